// The side panel: a timeline with token use, the raw events, and the shared state.
import { parseJson } from "./api.js";
import { arrange, button, empty, fill, h, keyed, onChange, pretty } from "./dom.js";
import { iconButton } from "./icons.js";
import { jsonField } from "./interrupts.js";

const OUTCOMES = {
  success: "Finished",
  interrupt: "Paused",
  cancelled: "Stopped",
  error: "Failed",
  disconnected: "Lost",
};
const seconds = (ms) => (ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(ms < 10_000 ? 2 : 1)} s`);
const noRuns = (what) => empty("No runs yet", `Send a message to see ${what}. Only runs that this page saw are shown.`);

/** Only the open tab is drawn. */
export function inspector(onClose) {
  const makers = { Timeline: timelinePanel, Events: eventsPanel, State: statePanel };
  const names = Object.keys(makers);
  const tabs = names.map((name) => h("button", { type: "button", role: "tab", onclick: () => select(name) }, name));
  const body = h("div.panel", { role: "tabpanel", tabIndex: 0 });
  const bar = h("div.tabs", { role: "tablist", onkeydown }, tabs);
  const header = h("header", {}, bar, iconButton("close", "Close the inspector", onClose));
  const element = h("aside.inspector", { "aria-label": "Inspector" }, header, body);
  let [selected, conversation, panel] = [names[0], null, null];

  function select(name) {
    selected = name;
    tabs.forEach((tab, index) => {
      tab.setAttribute("aria-selected", names[index] === name);
      tab.tabIndex = names[index] === name ? 0 : -1;
    });
    panel = makers[name](conversation);
    body.setAttribute("aria-label", name);
    fill(body, panel.element);
    panel.update();
  }

  function onkeydown({ key }) {
    const step = { ArrowLeft: names.length - 1, ArrowRight: 1 }[key];
    if (!step) return;
    const index = (names.indexOf(selected) + step) % names.length;
    select(names[index]);
    tabs[index].focus();
  }

  function update(shown) {
    if (shown === conversation) return panel.update();
    conversation = shown;
    select(selected);
  }
  return { element, update, focus: () => tabs[names.indexOf(selected)].focus() };
}

/** A section for each run, newest first. `makeBody(trace)` gives its view. */
function runsPanel(conversation, nothing, makeBody) {
  const element = h("div.runs");
  const views = keyed();
  const runView = (trace) => {
    const [badge, time, body] = [h("span.badge"), h("span.hint"), makeBody(trace)];
    const heading = h("h3", { title: trace.runId }, "Run ", h("code", {}, trace.runId.slice(0, 6)));
    const draw = onChange(() => {
      badge.dataset.outcome = trace.outcome ?? "live";
      fill(badge, OUTCOMES[trace.outcome] ?? "Live");
      fill(time, seconds(trace.now));
      body.update();
    });
    const section = h("section.run", {}, h("header", {}, heading, badge, time), body.element);
    return { element: section, update: () => draw(trace.now) };
  };
  const update = () => {
    const drawn = views(conversation.traces.map((trace) => [trace, () => runView(trace)])).reverse();
    for (const view of drawn) view.update();
    arrange(element, drawn.length ? drawn.map((view) => view.element) : [nothing]);
  };
  return { element, update };
}

function timelinePanel(conversation) {
  return runsPanel(conversation, noRuns("its model calls, tool calls and token use"), (trace) => {
    const element = h("div");
    const update = () => {
      const note = trace.rejoined && h("p.hint", {}, "Rejoined: what came before the rejoin has no timing.");
      fill(
        element,
        h(
          "ol.spans",
          {},
          trace.spans.map((span) => spanRow(span, trace.now)),
        ),
        note,
        trace.usage.map(usageRow),
      );
    };
    return { element, update };
  });
}

function spanRow({ kind, name, start, end, note }, total) {
  const length = (end ?? total) - start;
  const bar = h(`span.bar.${kind}-bar`);
  bar.style.left = `min(${(100 * start) / total}%, 100% - 4px)`;
  bar.style.width = `${(100 * length) / total}%`;
  const time = h("span.hint", {}, note ?? seconds(length));
  return h("li", {}, h("span.name", { title: name }, name), h("span.track", {}, bar), time);
}

function usageRow(usage) {
  const counts = [
    ["Input", usage.inputTokens],
    ["Output", usage.outputTokens],
    ["Cached", usage.cachedInputTokens],
    ["Reasoning", usage.reasoningTokens],
  ].filter(([, count]) => count !== undefined);
  const cells = counts.map(([name, count]) => h("div", {}, h("dt", {}, name), h("dd", {}, count.toLocaleString())));
  return h("div.usage", {}, h("p.hint", {}, usage.model ? `Tokens · ${usage.model}` : "Tokens"), h("dl", {}, cells));
}

function eventsPanel(conversation) {
  return runsPanel(conversation, noRuns("its AG-UI events"), (trace) => {
    const [note, list, rows] = [h("p.hint"), h("div.events"), keyed()];
    const draw = onChange(() => {
      fill(note, trace.dropped > 0 && `${trace.dropped.toLocaleString()} earlier events are not shown.`);
      arrange(list, rows(trace.events.map((entry) => [entry, () => eventRow(entry)])));
    });
    return { element: h("div", {}, note, list), update: () => draw(trace.events.at(-1)) };
  });
}

function eventRow({ at, event }) {
  const gist = typeof event.delta === "string" ? event.delta : (event.toolCallName ?? event.stepName ?? event.name);
  const summary = h(
    "summary",
    {},
    h("span.hint", {}, seconds(at)),
    h("code", {}, event.type),
    h("span.gist", {}, gist),
  );
  const json = h("pre");
  return h("details", { ontoggle: () => fill(json, pretty(event)) }, summary, json);
}

function statePanel(conversation) {
  const element = h("div.state");
  let editing = false;

  function show() {
    editing = false;
    const { state, editedState } = conversation;
    const json = JSON.stringify(editedState ?? state, null, 2);
    const edit = button("Edit", () => showEditor(json));
    if (json === "{}")
      return fill(element, empty("No shared state", "Tools share JSON with the page through ctx.state.", edit));
    const pending = editedState !== undefined;
    const note = pending ? "Your edit goes with the next message." : "Shared between this page and the agent's tools.";
    const discard = pending && button("Discard", () => conversation.editState(undefined));
    fill(element, h("p.hint", {}, note), h("pre", {}, json), h("div.buttons", {}, discard, edit));
  }

  function showEditor(value) {
    editing = true;
    const field = jsonField({ value, rows: 12, required: true, "aria-label": "State as JSON" });
    const close = () => {
      show();
      element.querySelector("button:last-child").focus();
    };
    const onsubmit = (event) => {
      event.preventDefault();
      const state = parseJson(field.value);
      if (state === null || pretty(state) === "{}") {
        field.setCustomValidity("The host takes an empty state for no change. Keep at least one key.");
        return field.reportValidity();
      }
      conversation.editState(state);
      close();
    };
    const buttons = h("div.buttons", {}, button("Cancel", close), h("button.button.primary", {}, "Save"));
    fill(element, h("form", { onsubmit }, field, buttons));
    field.focus();
  }

  const draw = onChange(() => editing || show());
  return { element, update: () => draw(conversation.state, conversation.editedState) };
}
