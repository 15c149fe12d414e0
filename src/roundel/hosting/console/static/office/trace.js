// A run's stored trace. Its spans, times and tokens are the server's own.
import { Problem } from "../ui/controls.js";
import { shortTime } from "../ui/format.js";
import { html, useEffect, useMemo, useRef } from "../view.js";
import { path } from "./admin.js";
import { capitalized, duration, lengthOf, moment } from "./format.js";
import { InSteps, Paged, Pending } from "./parts.js";
import { usePages, useRead } from "./reading.js";
import { Fold, SpanDetails, UsageFacts, fact } from "./span-details.js";

const TONES = { finished: "good", failed: "bad", paused: "warn" };
const KINDS = { model: "Model call", tool: "Tool", step: "Step", agent: "Subagent" };

export function StatusBadge({ status, code }) {
  if (code === "step_refused") return html`<span class="badge">Declined</span>`;
  return html`<span class="badge ${TONES[status] ?? ""}">${capitalized(status)}</span>`;
}

/** The runs of a `thread`, which has an `id`, an `agent` and an `owner`. A new `version` reads them again. */
export function ThreadRuns({ admin, thread, version }) {
  const { tenant, user } = thread.owner;
  const pages = usePages(admin, "/runs", {
    tenant: tenant ?? "",
    user,
    agent: thread.agent,
    thread: thread.id,
    limit: 20,
  });
  useEffect(() => {
    if (pages.items) pages.refresh();
  }, [version]);

  const card = (run, index) => {
    const summary = html`
      <time datetime=${run.startedAt} title=${moment(run.startedAt)}>${shortTime(run.startedAt)}</time>
      <span class="gist">${run.actor ? `by ${run.actor}` : run.id}</span>
      <${StatusBadge} status=${run.status} code=${run.code} />
    `;
    return html`
      <${Fold} key=${run.id} kind="run-card" summary=${summary} startsOpen=${index === 0}>
        <${Trace} admin=${admin} threadKey=${run.threadKey} runId=${run.id} listed=${run} isBadged />
      <//>
    `;
  };
  return html`
    <div class="run-cards"><${Paged} pages=${pages} none="It has no stored runs.">${(runs) => runs.map(card)}<//></div>
  `;
}

/**
 * `listed` is the run as a listing has it, if one does. Each read is audited, so the trace is read again only when
 * that says that the run has ended, or no longer has it. With `isBadged`, its status is shown elsewhere.
 */
export function Trace({ admin, threadKey, runId, listed, isBadged = false }) {
  const run = path`/threads/${threadKey}/runs/${runId}`;
  const read = useRead(admin, `${run}/trace`, { prompts: false });
  const trace = read.value;
  const wasListed = useRef(false);
  wasListed.current ||= Boolean(listed);
  const hasEndedSince = Boolean(listed?.endedAt && trace && !trace.endedAt);
  const hasLeftTheList = wasListed.current && !listed;
  useEffect(() => {
    if (hasEndedSince || hasLeftTheList) read.again();
  }, [hasEndedSince, hasLeftTheList]);
  if (!trace) return html`<${Pending} ...${read} />`;
  return html`
    <div class="trace">
      <dl class="facts">
        ${!isBadged && fact("Status", html`<${StatusBadge} status=${trace.status} code=${listed?.code} />`)}
        ${!isBadged && fact("Began", moment(trace.startedAt))}
        ${trace.endedAt && fact("Took", duration(lengthOf(trace)))}
        <${UsageFacts} usage=${trace.usage} />
      </dl>
      ${read.error && html`<${Problem}>This may be out of date. ${read.error.message}<//>`}
      ${trace.error && html`<${Problem}>${trace.error}<//>`}
      ${trace.spans.length > 0 && html`<${Waterfall} admin=${admin} run=${run} spans=${trace.spans} />`}
      ${trace.spans.length === 0 && html`<p class="hint">${whyEmpty(trace)}</p>`}
    </div>
  `;
}

function whyEmpty({ status, endedAt }) {
  if (status === "running" || status === "queued") return "Its steps are stored when it ends.";
  return endedAt
    ? "No model call, tool or step is stored for this run."
    : "Its process stopped before the trace was stored.";
}

function flattened(spans, depth = 0) {
  return spans.flatMap((span) => [{ span, depth }, ...flattened(span.children, depth + 1)]);
}

function Waterfall({ admin, run, spans }) {
  const rows = useMemo(() => flattened(spans), [spans]);
  const start = Date.parse(spans[0].startedAt);
  const end = rows.reduce((latest, { span }) => Math.max(latest, Date.parse(span.endedAt)), start + 1);
  const percent = (milliseconds) => `${(100 * milliseconds) / (end - start)}%`;

  const row = ({ span, depth }, number) => {
    // A tool can also fail by returning an error to the model.
    const status = span.status === "finished" && span.result?.isError ? "failed" : span.status;
    const place = { "--from": percent(Date.parse(span.startedAt) - start), "--length": percent(lengthOf(span)) };
    const summary = html`
      <span class="span-name" style=${{ "--depth": depth }} title="${KINDS[span.kind]}: ${span.name}">
        <span class="unseen">${KINDS[span.kind]}:</span>
        <bdi>${span.name}</bdi>
      </span>
      ${status !== "finished" && html`<${StatusBadge} status=${status} />`}
      <span class="span-track"><span class="span-bar" style=${place} /></span>
      <span class="span-time">${duration(lengthOf(span))}</span>
    `;
    return html`
      <${Fold} kind="span is-${span.kind} is-${status}" summary=${summary}>
        <${SpanDetails} admin=${admin} run=${run} span=${span} number=${number} />
      <//>
    `;
  };
  const kinds = Object.keys(KINDS).filter((kind) => rows.some(({ span }) => span.kind === kind));
  return html`
    <div class="waterfall"><${InSteps} items=${rows} step=${100}>${(shown) => shown.map(row)}<//></div>
    <p class="legend" aria-hidden="true">
      ${kinds.map((kind) => html`<span class="is-${kind}">${KINDS[kind]}</span>`)}
    </p>
  `;
}
