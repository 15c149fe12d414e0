// What a paused run asks: to approve a call, to confirm, or to give a value.
import { partsOfQuestion } from "../state/questions.js";
import { Button, submitted, unlessDoubleClick } from "../ui/controls.js";
import { inTrueOrder, pretty } from "../ui/format.js";
import { Icon } from "../ui/icons.js";
import { html, useEffect, useState } from "../view.js";
import { QuestionForm } from "./question-form.js";

const LONGEST_TIMER_MS = 2 ** 31 - 1;

/** `onAnswer(status, payload)` resumes the run. With `typed` and `onType`, whoever draws it keeps what is typed. */
export function RequestCard({ interrupt, onAnswer, disabled = false, typed, onType }) {
  const [own, setOwn] = useState({});
  const { reason, message, responseSchema, expiresAt, metadata } = interrupt;
  const { question, problem } = partsOfQuestion(message);
  const wantsValue = reason === "input_required";
  const title = wantsValue ? "The agent has a question" : "Approval needed";
  const entry = {
    typed: typed ?? own,
    onType: onType ?? setOwn,
    disabled,
    onAnswer: (...answer) => disabled || onAnswer(...answer),
  };
  return html`
    <section class="approval ${wantsValue ? "question" : ""}" aria-label=${title}>
      <header>
        <${Icon} name=${wantsValue ? "question" : "shield"} />
        <strong>${title}</strong>
        ${expiresAt && html`<${Expiry} at=${new Date(expiresAt)} />`}
      </header>
      <p class="words" dir="auto">${inTrueOrder(question)}</p>
      ${problem && html`<p class="problem" role="alert">${problem}</p>`}
      ${metadata?.tool && html`<${Call} tool=${metadata.tool} given=${metadata.arguments} />`}
      ${
        metadata?.alreadyRan &&
        html`
          <div class="ran">
            <strong>Already run</strong>
            <${EarlierCalls} calls=${metadata.alreadyRan} />
          </div>
        `
      }
      ${
        wantsValue
          ? html`<${QuestionForm} schema=${responseSchema} ...${entry} />`
          : html`<${Decision} isRepeat=${isRepeat(metadata)} ...${entry} />`
      }
    </section>
  `;
}

function isRepeat(call) {
  const byName = ([one], [other]) => one.localeCompare(other);
  const sorted = (given) => JSON.stringify(Object.entries(given ?? {}).sort(byName));
  return call?.alreadyRan?.some((ran) => ran.tool === call.tool && sorted(ran.arguments) === sorted(call.arguments));
}

function Expiry({ at }) {
  const [now, setNow] = useState(Date.now());
  useEffect(() => {
    const timer = setTimeout(() => setNow(Math.max(Date.now(), +at)), Math.min(at - Date.now(), LONGEST_TIMER_MS));
    return () => clearTimeout(timer);
  }, [+at]);
  const when = at.toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
  return html`<span class="hint">${at <= now ? "Expired" : "Expires"} ${when}</span>`;
}

function Call({ tool, given, result }) {
  const row = ([name, value]) => html`
    <dt>${inTrueOrder(name)}</dt>
    <dd dir="auto">${inTrueOrder(typeof value === "string" ? value : pretty(value))}</dd>
  `;
  return html`
    <div class="call">
      <code>${tool}</code>
      <dl>${Object.entries(given ?? {}).map(row)}</dl>
      ${result && html`<p class="outcome" dir="auto">${inTrueOrder(result)}</p>`}
    </div>
  `;
}

/** Approved calls that ran on a branch which the conversation has left. */
export function EarlierCalls({ calls }) {
  return calls.map((call) => html`<${Call} tool=${call.tool} given=${call.arguments} result=${call.result} />`);
}

/** Enter in the reason's field refuses, and only with a reason, so that a stray key decides nothing. */
function Decision({ isRepeat, typed, onType, onAnswer, disabled }) {
  const reason = typed.reason ?? "";
  const refuse = () => onAnswer("resolved", { approved: false, reason: reason.trim() || undefined });
  const approve = () => onAnswer("resolved", { approved: true });
  return html`
    <form class="decision" onSubmit=${submitted(() => reason.trim() && refuse())}>
      <input
        dir="auto"
        placeholder="Reason, if you refuse"
        aria-label="Reason for refusing"
        maxlength="4000"
        value=${reason}
        onInput=${({ target }) => onType({ reason: target.value })}
      />
      <div class="buttons">
        <${Button} kind=${isRepeat ? "primary" : ""} aria-disabled=${disabled} onClick=${unlessDoubleClick(refuse)}>
          Refuse
        <//>
        <${Button} kind=${isRepeat ? "" : "primary"} aria-disabled=${disabled} onClick=${unlessDoubleClick(approve)}>
          ${isRepeat ? "Run it again" : "Approve"}
        <//>
      </div>
    </form>
  `;
}
