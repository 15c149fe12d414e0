// A transcript: the thread's, or a subagent's.
import { isEvent, turnsOf } from "../state/transcript.js";
import { pretty } from "../ui/format.js";
import { Icon } from "../ui/icons.js";
import { Fragment, html, useMemo } from "../view.js";
import { AnswerActions } from "./actions.js";
import { Answers } from "./answers.js";
import { Reading, useReading } from "./context.js";
import { Markdown } from "./markdown.js";
import { Note } from "./note.js";
import { AlreadyRan } from "./notes.js";
import { CitedText } from "./sources.js";
import { ToolCard } from "./tool-card.js";
import { Unsent, UserMessage } from "./user-message.js";

const CUT_SHORT = {
  cancelled: "Stopped",
  length: "Cut short: it reached the length limit",
  refusal: "The model declined",
};

/**
 * With a `conversation`, the user can edit, regenerate, rate and change version. Without one it is only read, and
 * `isPaused` says that its run waits for the user's answer.
 */
export function Messages({ transcript, api, isLive = false, isPaused, userName = "You", fetchFile, conversation }) {
  const given = { api, fetchFile, userName, conversation, isPaused };
  const reading = useMemo(() => given, Object.values(given));
  const turns = turnsOf(transcript.messages);
  const turn = (messages, index) => {
    const isLast = index === turns.length - 1;
    return html`<${Turn} key=${messages[0].id} ...${{ messages, transcript, isLast }} isLive=${isLive && isLast} />`;
  };
  const brokeOff = conversation?.ending?.brokeOff;
  return html`
    <${Reading.Provider} value=${reading}>
      <div class="messages">
        ${turns.map(turn)}
        ${brokeOff && !transcript.byId.has(brokeOff.id) && html`<${BrokenOff} message=${brokeOff} />`}
        ${conversation?.unsent && html`<${Unsent} conversation=${conversation} />`}
      </div>
    <//>
  `;
}

/** A turn that is over is drawn again only when something other than the last turn's words has changed. */
function Turn({ messages, transcript, isLast, isLive }) {
  const reading = useReading();
  const { conversation } = reading;
  const lastAnswer = messages.findLast(({ role }) => role === "assistant");
  const isSettled = !isLive && !(isLast && conversation?.interrupts.length);

  function view(message) {
    if (message.role === "user") return html`<${UserMessage} message=${message} />`;
    if (isEvent(message)) return html`<${Event} message=${message} />`;
    if (message.role === "reasoning") {
      return html`<${Reasoning} message=${message} isLive=${isLive && message === messages.at(-1)} />`;
    }
    if (message.role !== "assistant") return null;
    // Regenerating sends the question again, and an event must never go back as the user's words.
    const question = messages[0].role === "user" && !message.metadata?.byStaff ? messages[0] : null;
    // A comment that is being written must stay on the page, or it would lose the keyboard.
    const hasComment = conversation?.draft.get("comments", message.id) !== undefined;
    const hasActions = conversation && (hasComment || (isSettled && message === lastAnswer));
    return html`
      <${Answer} message=${message} transcript=${transcript} isLive=${isLive}>
        ${hasActions && html`<${AnswerActions} ...${{ conversation, message, question }} />`}
      <//>
    `;
  }

  const withAnswers = (message) => html`
    <${Fragment} key=${message.id}>
      ${view(message)}
      ${conversation?.lastForkId === message.id && html`<${AlreadyRan} conversation=${conversation} />`}
      ${conversation && html`<${Answers} conversation=${conversation} after=${message.id} />`}
    <//>
  `;
  return useMemo(
    () => messages.map(withAnswers),
    [reading, transcript, transcript.revision, conversation?.revision, isLast && messages],
  );
}

function Answer({ message, transcript, isLive, children }) {
  const { id, content, toolCalls = [], metadata } = message;
  const card = (call) => html`
    <${ToolCard} key=${call.id} call=${call} transcript=${transcript} isLive=${isLive} Messages=${Messages} />
  `;
  return html`
    <article class="message assistant" aria-label=${metadata?.byStaff ?? "Agent"} data-id=${id}>
      ${
        metadata?.byStaff &&
        html`
          <p class="author">
            <${Icon} name="person" />
            <bdi>${metadata.byStaff}</bdi>
            <span class="badge">Staff</span>
          </p>
        `
      }
      ${content && html`<${CitedText} text=${content} citations=${metadata?.citations} />`}
      ${metadata?.cutShort && html`<span class="badge">${CUT_SHORT[metadata.cutShort]}</span>`}
      ${toolCalls.length > 0 && html`<div class="calls">${toolCalls.map(card)}</div>`}
      ${children}
    </article>
  `;
}

function BrokenOff({ message }) {
  return html`
    <article class="message assistant broken-off" aria-label="Agent">
      <${Markdown} text=${message.content} />
      <span class="badge warn">This answer broke off, and was not saved</span>
    </article>
  `;
}

function Reasoning({ message, isLive }) {
  return html`
    <details class="reasoning" open=${isLive} data-id=${message.id}>
      <summary>
        <${Icon} name="chevron" />
        ${isLive ? "Thinking…" : "Reasoning"}
      </summary>
      <div class="thoughts" dir="auto">${message.content}</div>
    </details>
  `;
}

function Event({ message }) {
  const { name, data } = message.content;
  if (name === "taken_over") return html`<${Note} icon="person">${String(data?.by)} joined the conversation.<//>`;
  if (name === "handed_back") return html`<${Note} icon="person">The conversation is back with the assistant.<//>`;
  const words =
    name === "call_finished"
      ? html`
          Outcome of
          <code>${String(data?.tool)}</code>
        `
      : html`
          Event
          <code>${name}</code>
        `;
  return html`
    <details class="thread-event" data-id=${message.id}>
      <summary>
        <${Icon} name="chevron" />
        ${words}
      </summary>
      <pre class="thoughts">${pretty(data ?? null)}</pre>
    </details>
  `;
}
