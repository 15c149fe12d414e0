// The foot of a conversation: taking it over, replying, and handing it back.
import { newId } from "../api.js";
import { Button, Problem, submitOnEnter, submitted } from "../ui/controls.js";
import { html, useLayoutEffect, useRef, useState, useStore } from "../view.js";
import { useKeptFocus } from "./parts.js";
import { useAction } from "./reading.js";

/** The stream brings each step's outcome, so nothing here changes the thread itself. */
export function TakeOver({ admin, watched, onChange }) {
  const action = useAction();
  const reply = useStore(admin.draft(watched.path));
  const wasTakenHere = useRef(false);
  const foot = useKeptFocus();
  const { takenOver } = watched.thread;
  const waitsForRun = action.isBusy && Boolean(watched.liveRunId);

  async function act(step, body) {
    await admin.post(`${watched.path}/${step}`, body);
    onChange?.();
  }

  function takeOver(name) {
    wasTakenHere.current = true;
    action.run(() => act("take-over", { name }));
  }

  /** The same text keeps its id, so it is said once also if the first answer was lost. */
  async function say() {
    const { text } = reply;
    const runId = reply.outgoing?.text === text ? reply.outgoing.runId : newId();
    reply.set({ outgoing: { runId, text } });
    try {
      await admin.post(`${watched.path}/say`, { text, runId });
    } catch (error) {
      const isHostsOwnRefusal = Boolean(error.code);
      if (isHostsOwnRefusal) reply.set({ outgoing: null });
      throw error;
    }
    const typedSince = reply.text.startsWith(text) ? reply.text.slice(text.length) : reply.text;
    reply.set({ text: typedSince, outgoing: null });
  }

  const isMine = takenOver && admin.isMe(takenOver.by);
  const handBack =
    takenOver &&
    html`<${Button} aria-disabled=${action.isBusy} onClick=${() => action.run(() => act("hand-back"))}>Hand back<//>`;
  const replyForm = () => html`
    <${ReplyForm}
      text=${reply.text}
      name=${takenOver.name}
      takesFocus=${wasTakenHere.current}
      isBusy=${action.isBusy}
      onInput=${(text) => reply.set({ text })}
      onSend=${() => reply.text.trim() && action.run(say)}
    >
      ${handBack}
    <//>
  `;
  const takeOverForm = () => html`
    <${TakeOverForm} admin=${admin} holder=${takenOver?.name} isBusy=${action.isBusy} onTakeOver=${takeOver}>
      ${handBack}
    <//>
    ${reply.text && html`<p class="hint">Your unsent reply is kept: <bdi>${reply.text}</bdi></p>`}
  `;
  return html`
    <section class="take-over" ref=${foot} tabindex="-1">
      ${isMine ? replyForm() : takeOverForm()}
      <p class="hint" role="status">${waitsForRun && "Waiting for the turn that is under way to end…"}</p>
      <${Problem}>${action.problem}<//>
    </section>
  `;
}

function TakeOverForm({ admin, holder, isBusy, onTakeOver, children }) {
  const draft = admin.draft("name");
  const [name, setName] = useState(draft.text || admin.caller.user);

  function takeOver() {
    draft.set({ text: name.trim() });
    onTakeOver(draft.text);
  }

  return html`
    <form class="buttons" onSubmit=${submitted(takeOver)}>
      <span class="hint">
        ${holder ? html`<bdi>${holder}</bdi> has this conversation.` : "The agent has this conversation."}
      </span>
      <label title="The user is told this name.">
        Your name
        <input
          required
          pattern=".*\\S.*"
          maxlength="200"
          value=${name}
          onInput=${(event) => setName(event.target.value)}
        />
      </label>
      ${children}
      <button class="button" aria-disabled=${isBusy}>Take over</button>
    </form>
  `;
}

function ReplyForm({ text, name, takesFocus, isBusy, onInput, onSend, children }) {
  const field = useRef();
  useLayoutEffect(() => {
    if (takesFocus) field.current.focus();
  }, []);
  return html`
    <form onSubmit=${submitted(onSend)}>
      <textarea
        ref=${field}
        aria-label="Reply"
        placeholder="Reply as ${name}"
        dir="auto"
        rows="2"
        value=${text}
        onInput=${(event) => onInput(event.target.value)}
        onKeyDown=${submitOnEnter}
      />
      <div class="buttons">
        <span class="hint">You have this conversation. The agent is silent until you hand it back.</span>
        ${children}
        <button class="button primary" aria-disabled=${isBusy || !text.trim()}>Send</button>
      </div>
    </form>
  `;
}
