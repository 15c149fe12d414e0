// What a paused run asks: to approve a call, to confirm, or to give a value.
import { parseJson } from "./api.js";
import { button, h, pretty, unlessDoubleClick } from "./dom.js";
import { icon } from "./icons.js";

/** `answer(status, payload)` resumes the run. */
export function interruptCard(interrupt, answer) {
  const wantsValue = interrupt.reason === "input_required";
  const expiry = interrupt.expiresAt && `Expires ${new Date(interrupt.expiresAt).toLocaleString()}`;
  const title = wantsValue ? "The agent has a question" : "Approval needed";
  return h(
    "section.approval",
    { "aria-label": title },
    h("header", {}, icon("shield"), h("strong", {}, title), expiry && h("span.hint", {}, expiry)),
    h("p", { dir: "auto" }, interrupt.message),
    wantsValue ? valueForm(interrupt.responseSchema, answer) : decision(interrupt.metadata, answer),
  );
}

function decision(call, answer) {
  const rows = Object.entries(call?.arguments ?? {}).map(([name, value]) => [
    h("dt", {}, name),
    h("dd", {}, typeof value === "string" ? value : pretty(value)),
  ]);
  const reason = h("input", { placeholder: "Reason, if you refuse", "aria-label": "Reason for refusing" });
  const refuse = unlessDoubleClick(() =>
    answer("resolved", { approved: false, reason: reason.value.trim() || undefined }),
  );
  const approve = unlessDoubleClick(() => answer("resolved", { approved: true }));
  return [
    call && h("div.call", {}, h("code", {}, call.tool), rows.length > 0 && h("dl", {}, rows)),
    h("div.buttons", {}, reason, button("Refuse", refuse), button("Approve", approve, ".primary")),
  ];
}

function valueForm(schema, answer) {
  const { element, read } = schema.properties ? objectField(schema) : field("Your answer", schema, true);
  const onsubmit = (event) => {
    event.preventDefault();
    answer("resolved", read());
  };
  const decline = unlessDoubleClick(() => answer("cancelled"));
  const buttons = [button("Decline", decline), h("button.button.primary", {}, "Answer")];
  return h("form", { onsubmit }, element, h("div.buttons", {}, buttons));
}

function objectField({ properties, required = [] }) {
  const names = Object.keys(properties);
  const fields = names.map((name) => field(properties[name].title ?? name, properties[name], required.includes(name)));
  const read = () => Object.fromEntries(names.map((name, index) => [name, fields[index].read()]));
  return { element: fields.map((each) => each.element), read };
}

/** A control for a JSON Schema. What has no simple one is typed as JSON. */
function field(label, schema, required) {
  const choices = schema.enum ?? (schema.type === "boolean" && [true, false]);
  let control;
  let parse = parseJson;
  if (choices) {
    const name = (value) => (typeof value === "boolean" ? (value ? "Yes" : "No") : String(value));
    const options = choices.map((value) => h("option", { value: JSON.stringify(value) }, name(value)));
    control = h("select", { required }, h("option", { value: "" }, "Choose…"), options);
  } else if (schema.type === "string") {
    [control, parse] = [h("input", { required }), String];
  } else if (schema.type === "integer" || schema.type === "number") {
    [control, parse] = [h("input", { required, type: "number", step: schema.type === "number" ? "any" : 1 }), Number];
  } else {
    control = jsonField({ required, rows: 3, placeholder: `JSON that fits ${JSON.stringify(schema)}` });
  }
  return { element: h("label", {}, label, control), read: () => (control.value ? parse(control.value) : undefined) };
}

/** A text area that keeps its form from being sent while it holds anything but JSON. */
export function jsonField(properties) {
  const oninput = ({ target }) => {
    try {
      if (target.value) JSON.parse(target.value);
      target.setCustomValidity("");
    } catch (error) {
      target.setCustomValidity(error.message);
    }
  };
  return h("textarea.json", { ...properties, spellcheck: false, oninput });
}
