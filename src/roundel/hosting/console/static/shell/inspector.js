// The side panel: the stored trace for those who may read it, the raw events, and the shared state.
import { Empty, IconButton } from "../ui/controls.js";
import { pretty } from "../ui/format.js";
import { html, useMemo, useState, useStore } from "../view.js";
import { StatePanel } from "./state-panel.js";

const OUTCOMES = {
  success: ["Finished", "good"],
  interrupt: ["Paused", "warn"],
  cancelled: ["Stopped", ""],
  error: ["Failed", "bad"],
  declined: ["Declined", ""],
  live: ["Live", ""],
  lost: ["Lost", "bad"],
};
const STEPS = { ArrowLeft: -1, ArrowRight: 1 };

export function Inspector({ visit, conversation, panel }) {
  const { api, listing, office } = visit;
  const { agent, id, isStored, run } = useStore(conversation);
  const liveRunId = run && run.phase !== "sending" ? run.id : null;
  const panels = {
    Trace: () => html`
      <${office.TracePanel} ...${{ api, listing, agent, liveRunId }} key=${id} threadId=${isStored ? id : null} />
    `,
    Events: () => html`<${Runs} conversation=${conversation} />`,
    State: () => html`<${StatePanel} conversation=${conversation} />`,
  };
  if (!office?.mayReadTraces(listing)) delete panels.Trace;
  const names = Object.keys(panels);
  const [selected, select] = useState(names[0]);

  function onKeyDown({ key, currentTarget }) {
    if (!STEPS[key]) return;
    const index = (names.indexOf(selected) + STEPS[key] + names.length) % names.length;
    select(names[index]);
    currentTarget.children[index].focus();
  }

  const tab = (name) => html`
    <button
      type="button"
      role="tab"
      aria-selected=${name === selected}
      tabindex=${name === selected ? 0 : -1}
      onClick=${() => select(name)}
    >
      ${name}
    </button>
  `;
  return html`
    <aside class="inspector" aria-label="Inspector" ref=${panel.element}>
      <header>
        <div class="tabs" role="tablist" onKeyDown=${onKeyDown}>${names.map(tab)}</div>
        <${IconButton} icon="close" label="Close the inspector" onClick=${() => panel.setOpen(false)} />
      </header>
      <div class="panel" role="tabpanel" tabindex="0" aria-label=${selected}>${panels[selected]()}</div>
    </aside>
  `;
}

function Runs({ conversation }) {
  const { runs, run: live } = conversation;
  if (!runs.length) {
    return html`
      <${Empty} title="No runs yet" hint="The AG-UI events of the runs that this page follows are shown here." />
    `;
  }
  const section = (run) => html`<${Run} key=${run} run=${run} isLive=${run === live} />`;
  return html`<div class="runs">${runs.toReversed().map(section)}</div>`;
}

function Run({ run, isLive }) {
  const outcome = outcomeOf(run.end) ?? (isLive ? "live" : "lost");
  const [label, tone] = OUTCOMES[outcome];
  const row = (entry) => html`<${Event} key=${entry} entry=${entry} />`;
  const events = useMemo(() => run.events.map(row), [run.events.at(-1)]);
  return html`
    <section class="run">
      <header>
        <h3 title=${run.id}>Run ${run.id.slice(0, 6)}</h3>
        <span class="badge ${tone}" data-outcome=${outcome}>${label}</span>
      </header>
      ${run.dropped > 0 && html`<p class="hint">${run.dropped.toLocaleString()} earlier events are not shown.</p>`}
      <div class="events">${events}</div>
      ${run.end?.usage?.map((usage) => html`<${Usage} usage=${usage} />`)}
    </section>
  `;
}

function outcomeOf(end) {
  if (!end) return null;
  if (end.code === "step_refused") return "declined";
  return end.type === "RUN_ERROR" ? "error" : (end.outcome?.type ?? "success");
}

const seconds = (ms) => (ms < 1000 ? `${ms} ms` : `${(ms / 1000).toFixed(1)} s`);

function Event({ entry: { at, event } }) {
  const [isOpen, setOpen] = useState(false);
  const gist = typeof event.delta === "string" ? event.delta : (event.toolCallName ?? event.stepName ?? event.name);
  return useMemo(
    () => html`
      <details onToggle=${({ target }) => setOpen(target.open)}>
        <summary>
          <span class="hint">${seconds(at)}</span>
          <code>${event.type}</code>
          <span class="gist">${gist}</span>
        </summary>
        ${isOpen && html`<pre>${pretty(event)}</pre>`}
      </details>
    `,
    [isOpen],
  );
}

function Usage({ usage }) {
  const counts = [
    ["Input", usage.inputTokens],
    ["Output", usage.outputTokens],
    ["Cached", usage.cachedInputTokens],
    ["Reasoning", usage.reasoningTokens],
  ];
  const cell = ([name, count]) =>
    count !== undefined &&
    html`
      <div>
        <dt>${name}</dt>
        <dd>${count.toLocaleString()}</dd>
      </div>
    `;
  return html`
    <div class="usage">
      <p class="hint">${usage.model ? `Tokens · ${usage.model}` : "Tokens"}</p>
      <dl>${counts.map(cell)}</dl>
    </div>
  `;
}
