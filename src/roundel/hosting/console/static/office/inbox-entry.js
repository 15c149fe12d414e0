// One approval or request for a person: what is asked, its outcome, and its conversation.
import { parseJson } from "../api.js";
import { RequestCard } from "../chat/request-card.js";
import { Button, Problem } from "../ui/controls.js";
import { inTrueOrder, pretty } from "../ui/format.js";
import { Icon } from "../ui/icons.js";
import { html, useStore } from "../view.js";
import { READ_THREADS, path } from "./admin.js";
import { Conversation } from "./conversation.js";
import { moment } from "./format.js";
import { OpenHeader, Pending, Whose, useKeptFocus } from "./parts.js";
import { useAction, useRead } from "./reading.js";

/** A user's words can reach an entry's message and its call's arguments. */
function asShown(entry) {
  const { call, message, alreadyRan } = entry;
  return { ...entry, ...parseJson(inTrueOrder(JSON.stringify({ call, message, alreadyRan }))) };
}

export function titleOf(entry) {
  const { call, message } = asShown(entry);
  if (!call) return message ?? "Continue?";
  const given = Object.entries(call.arguments).map(([name, value]) => `${name}: ${JSON.stringify(value)}`);
  return `${call.name} (${given.join(", ").slice(0, 200)})`;
}

/** It is kept fresh, since a colleague may settle it, and its user may be erased. */
export function InboxEntry({ admin, id, back, onChange }) {
  const read = useRead(admin, path`/approvals/${id}`, {}, { isKeptFresh: true });
  const action = useAction();
  const pinned = useKeptFocus();
  const draft = useStore(admin.draft("inbox"));
  const entry = read.value && asShown(read.value);

  function changed() {
    read.again();
    onChange();
  }

  function decide(decision) {
    action.run(async () => {
      await admin.post(path`/approvals/${id}/decision`, decision).finally(changed);
      draft.put("answers", id, undefined);
    });
  }

  if (!entry) {
    return html`
      <${OpenHeader} title="Inbox" back=${back} />
      <${Pending} ...${read} />
    `;
  }
  const Question = entry.kind === "person" ? PersonRequest : ApprovalRequest;
  const card = html`
    <section class="pinned" ref=${pinned} tabindex="-1">
      ${entry.isOpen && html`<${Question} entry=${entry} draft=${draft} isBusy=${action.isBusy} decide=${decide} />`}
      <div role="status">
        ${!entry.isOpen && html`<${Outcome} entry=${entry} />`}
      </div>
      <${Problem}>${action.problem ?? (read.error && `This may be out of date. ${read.error.message}`)}<//>
    </section>
  `;
  if (admin.may(READ_THREADS)) {
    return html`
      <${Conversation} admin=${admin} threadKey=${entry.threadKey} back=${back} onChange=${changed}>${card}<//>
    `;
  }
  const whose = html`<${Whose} admin=${admin} owner=${entry.owner} agent=${entry.agent} />`;
  return html`
    <${OpenHeader} title=${entry.kind === "person" ? "Request for a person" : "Approval"} about=${whose} back=${back} />
    ${card}
    <p class="hint quiet">To read the conversation, you need the scope <code>${READ_THREADS}</code>.</p>
  `;
}

function ApprovalRequest({ entry, draft, isBusy, decide }) {
  const { call, schema } = entry;
  const interrupt = {
    id: entry.id,
    reason: schema ? "input_required" : "confirmation",
    message: entry.message ?? (call ? `Allow ${call.name}?` : "Continue?"),
    responseSchema: schema,
    expiresAt: entry.expiresAt,
    metadata: {
      tool: call?.name,
      arguments: call?.arguments,
      alreadyRan: entry.alreadyRan.length ? entry.alreadyRan : undefined,
    },
  };
  function onAnswer(status, payload) {
    if (status === "cancelled") decide({ approved: false });
    else if (schema) decide({ approved: true, value: payload });
    else decide(payload);
  }
  return html`
    <${RequestCard}
      interrupt=${interrupt}
      typed=${draft.get("answers", entry.id) ?? {}}
      onType=${(typed) => draft.put("answers", entry.id, typed)}
      disabled=${isBusy}
      onAnswer=${onAnswer}
    />
  `;
}

function PersonRequest({ entry, isBusy, decide }) {
  return html`
    <div class="note-card is-open">
      <header>
        <${Icon} name="person" />
        <strong>A person is asked for</strong>
      </header>
      <p dir="auto">${entry.message}</p>
      <div class="buttons">
        <span class="hint">The agent goes on answering until somebody takes over.</span>
        <${Button} aria-disabled=${isBusy} onClick=${() => decide({ approved: false })}>Dismiss<//>
      </div>
    </div>
  `;
}

function outcomeOf({ kind, schema, decided, expiresAt }) {
  const isExpired = decided ? !decided.by : expiresAt && Date.parse(expiresAt) < Date.now();
  if (isExpired) return { word: "Expired", tone: "warn" };
  if (!decided) return { word: "Closed", tone: "" };
  if (decided.approved) return { word: schema ? "Answered" : "Approved", tone: "good" };
  return { word: kind === "person" ? "Dismissed" : "Refused", tone: "" };
}

export function OutcomeBadge({ entry }) {
  const { word, tone } = outcomeOf(entry);
  const by = entry.decided?.by;
  const words = by ? `${word} by ${by.user}` : word;
  return html`<span class="badge ${tone}"><span>${words}</span></span>`;
}

function Outcome({ entry }) {
  const { decided, call } = entry;
  const lapse =
    entry.kind === "person"
      ? "The conversation was taken over, or has moved on."
      : "It no longer waits, and nobody decided it.";
  return html`
    <div class="note-card">
      <header>
        <${OutcomeBadge} entry=${entry} />
        <span class="hint">${decided ? moment(decided.at) : lapse}</span>
      </header>
      ${entry.message && html`<p dir="auto">${entry.message}</p>`}
      ${call && html`<pre><strong>${call.name}</strong> ${pretty(call.arguments)}</pre>`}
      ${decided?.reason && html`<p>Reason: <bdi>${decided.reason}</bdi></p>`}
      ${decided?.approved && entry.schema && html`<pre>${JSON.stringify(decided.value, null, 2)}</pre>`}
    </div>
  `;
}
