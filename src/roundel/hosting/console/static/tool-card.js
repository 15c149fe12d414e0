// One tool call: its arguments, its progress, the subagent that it runs, and its result.
import { fill, h, onChange, pretty } from "./dom.js";
import { icon } from "./icons.js";
import { downloadView, mediaView } from "./media.js";
import { mediaOf, textOf } from "./transcript.js";

const section = (title, ...content) => [h("h4", {}, title), ...content];

/** `makeList` makes the view of a subagent's messages. */
export function toolCard(conversation, makeList) {
  const [name, gist, badge] = [h("code"), h("span.gist"), h("span.badge")];
  const [input, inner, output] = [h("div"), h("div"), h("div")];
  const summary = h("summary", {}, icon("tool"), name, gist, badge, icon("chevron"));
  const element = h("details.tool", {}, summary, h("div.tool-body", {}, input, inner, output));
  let list;

  const drawCall = onChange((tool, json) => {
    fill(name, tool);
    fill(input, section("Arguments", h("pre", {}, pretty(json))));
  });
  const drawResult = onChange((content, rest) => {
    if (content === undefined) return fill(output);
    const views = mediaOf(content).map((part) => mediaView(part, conversation));
    const files = h("div.files", {}, views, rest && downloadView(rest, conversation, "Whole result", "result.txt"));
    fill(output, section("Result", h("pre", {}, pretty(textOf(content))), files));
  });
  const drawStatus = onChange((status, text) => {
    element.dataset.status = status;
    fill(badge, status === "Running" && h("span.spinner"), status);
    fill(gist, text.slice(0, 200));
  });

  function update({ id, function: call }, result) {
    const { run, interrupts, progress, subagents } = conversation;
    // While it waits, its approval card shows the same call.
    element.hidden = !run && interrupts.some((each) => each.toolCallId === id);
    drawCall(call.name, call.arguments);
    drawResult(result?.content, result?.metadata?.shortened?.url);
    if (result) drawStatus(result.error ? "Error" : "Done", textOf(result.content));
    else drawStatus(run ? "Running" : interrupts.length ? "Waiting" : "No result", progress.get(id) ?? call.arguments);
    const subagent = [...subagents.values()].find((each) => each.callId === id);
    if (subagent && !list) fill(inner, section(`Agent ${subagent.name}`, (list = makeList()).element));
    if (subagent) list.update(subagent.transcript);
  }
  return { element, update };
}
