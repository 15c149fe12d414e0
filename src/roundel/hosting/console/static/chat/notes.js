// What the page has to say after the last message: how the turn ended, what it waits for, and what went wrong.
import { whyIgnored } from "../state/questions.js";
import { beginsTurn, turnsOf } from "../state/transcript.js";
import { Button } from "../ui/controls.js";
import { Icon } from "../ui/icons.js";
import { html } from "../view.js";
import { Versions } from "./actions.js";
import { Note } from "./note.js";
import { EarlierCalls } from "./request-card.js";

// The thread's own fields and a message's own marks say these for as long as they hold.
const SAID_ELSEWHERE = ["waiting", "taken_over", "length"];
const DECLINED =
  "The workflow stopped here, since that was declined or not answered in time. Send a message to start again.";
const ERROR_ID = / (\(error \w+\))$/;

export function Notes({ conversation }) {
  const { run, runs, problem, notices, answered, forks } = conversation;
  const ignored = !run && whyIgnored(runs.at(-1), answered);
  const shown = notices.filter(({ code }) => !SAID_ELSEWHERE.includes(code));
  return html`
    <div class="notes">
      ${!run && forks.has(null) && html`<${Versions} conversation=${conversation} fork=${forks.get(null)} />`}
      ${shown.map((notice) => html`<${Note}>${wordsFor(notice)}<//>`)}
      ${ignored && html`<${Note} tone="warn" role="alert">${ignored}<//>`}
      ${!conversation.lastForkId && html`<${AlreadyRan} conversation=${conversation} />`}
      <${Waiting} conversation=${conversation} />
      <${StateConflict} conversation=${conversation} />
      ${problem && !conversation.unsent && html`<${Failure} message=${problem.message} onRetry=${problem.retry} />`}
      ${!run && !problem?.retry && !conversation.unsent && html`<${Ending} conversation=${conversation} />`}
    </div>
  `;
}

/** What was done on another branch stays done, so it stays in sight. An open request's card shows it too. */
export function AlreadyRan({ conversation: { alreadyRan, interrupts } }) {
  if (!alreadyRan.length || interrupts.some(({ metadata }) => metadata?.alreadyRan)) return null;
  return html`
    <${Note}>
      In another version of this conversation, this has already run:
      <${EarlierCalls} calls=${alreadyRan} />
    <//>
  `;
}

function wordsFor({ code, message }) {
  return code === "unknown_interrupt" ? "Your answer came too late: that request is no longer open." : message;
}

function Waiting({ conversation: { waiting, takenOverBy } }) {
  if (takenOverBy) {
    return html`<${Note} icon="person">${takenOverBy} from our staff has this conversation, and will answer.<//>`;
  }
  if (!waiting.length) return null;
  const needsStaff = waiting.some(({ kind }) => kind !== "result");
  return html`
    <${Note} icon="clock">
      This is waiting for ${needsStaff ? "a member of staff" : "a result"}. You can go on meanwhile.
    <//>
  `;
}

function Ending({ conversation }) {
  const { ending, transcript, interrupts, waiting, takenOverBy } = conversation;
  const goOn = () => conversation.goOn();
  if (ending?.code === "step_refused") return html`<${Note}>${DECLINED}<//>`;
  if (ending?.status === "failed") {
    return html`<${Failure} message=${ending.message} onRetry=${ending.isGivenBack ? null : goOn} />`;
  }
  if (conversation.isWithdrawn) return html`<${Withdrawn} conversation=${conversation} />`;
  if (!awaitsAnswer(transcript) || interrupts.length || waiting.length || takenOverBy) return null;
  if (ending?.status === "finished") {
    return transcript.messages.at(-1).role === "user" && html`<${Note} icon="check">Done.<//>`;
  }
  const words = ending ? "This was stopped before it had an answer." : "This turn has no answer.";
  return html`
    <p class="hint unfinished">
      ${words}
      <${Button} onClick=${goOn}>Go on<//>
    </p>
  `;
}

/** A workflow goes on by asking again. A model would only be told that its call has no result, so it starts over. */
function Withdrawn({ conversation }) {
  const turn = turnsOf(conversation.transcript.messages).at(-1) ?? [];
  const [first] = turn;
  const startsOver = first?.role === "user" && turn.some(({ toolCalls }) => toolCalls?.length);
  const askAgain = () => (startsOver ? conversation.redo(first.id, first.content) : conversation.goOn());
  return html`
    <p class="hint unfinished">
      This version's request was withdrawn when another one was opened.
      <${Button} onClick=${askAgain}>Ask again<//>
    </p>
  `;
}

function awaitsAnswer({ messages }) {
  const last = messages.at(-1);
  return Boolean(last) && (beginsTurn(last) || last.role === "tool");
}

function Failure({ message, onRetry }) {
  const [words, id] = message.split(ERROR_ID);
  return html`
    <div class="error" role="alert">
      <${Icon} name="alert" />
      <span>${words} <small>${id}</small></span>
      ${onRetry && html`<${Button} onClick=${onRetry}>Try again<//>`}
    </div>
  `;
}

/** An edit that would undo a run's change goes with no run until the user has chosen. */
export function StateConflict({ conversation }) {
  const { draft, state, editedState } = conversation;
  if (!editedState?.conflicts.length) return null;
  const parts = editedState.conflicts.join(", ");
  return html`
    <${Note} tone="warn" role="alert">
      Your edit of the state is held back, because a run has changed the same part since: ${parts}.
      <div class="buttons">
        <${Button} onClick=${() => draft.set({ stateEdit: null })}>Discard my edit<//>
        <${Button} onClick=${() => draft.set({ stateEdit: { base: state, value: editedState.value } })}>Use mine<//>
      </div>
    <//>
  `;
}
