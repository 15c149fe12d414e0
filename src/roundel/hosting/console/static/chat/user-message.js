// A message of the user's: as it was sent, while it is edited, and while it is on its way.
import { contentOfEdit } from "../state/drafts.js";
import { fileNamesOf, mediaOf, partsOf, textOf } from "../state/transcript.js";
import { Button, IconButton, submitOnEnter, submitted, useFocus } from "../ui/controls.js";
import { html, useLayoutEffect, useRef, useStore } from "../view.js";
import { Versions } from "./actions.js";
import { Attachments, nameOf, RemovableFile } from "./attachments.js";
import { useReading } from "./context.js";
import { Note } from "./note.js";

// What the host stores, for the model, in place of a file that it could not take.
const LEFT_OUT = "[An attachment was left out.]";
const isLeftOut = (part) => part.text === LEFT_OUT;
const ownWords = (content) => textOf(partsOf(content).filter((part) => !isLeftOut(part)));

export function UserMessage({ message }) {
  const { conversation, userName } = useReading();
  const draft = useStore(conversation?.draft);
  const { id, content } = message;
  const kept = draft?.get("edits", id);
  const edit = kept?.runId ? undefined : kept;
  const editButton = useRef();
  const wasEditing = useRef(false);
  useLayoutEffect(() => {
    if (wasEditing.current && !edit) editButton.current.focus();
    wasEditing.current = Boolean(edit);
  }, [Boolean(edit)]);

  const beginEdit = () => draft.put("edits", id, { text: ownWords(content), media: mediaOf(content) });
  const fork = conversation?.forks.get(id);
  const skipped = whatWasLeftOut(content, draft?.get("skipped", id) ?? []);
  return html`
    <article class="message user" aria-label=${userName} data-id=${id}>
      ${
        edit
          ? html`<${Editor} conversation=${conversation} id=${id} edit=${edit} />`
          : html`
              <${Said} content=${content}>
                ${
                  conversation &&
                  html`
                    <${IconButton} icon="edit" label="Edit" kind="small" buttonRef=${editButton} onClick=${beginEdit} />
                  `
                }
              <//>
            `
      }
      ${fork && html`<${Versions} conversation=${conversation} fork=${fork} />`}
    </article>
    ${skipped.map((words) => html`<${Note} tone="warn">${words}<//>`)}
  `;
}

/** Every version of a message has the same id, so a notice holds for those that still have the files that it had. */
function whatWasLeftOut(content, notices) {
  const hasMark = partsOf(content).some(isLeftOut);
  const names = fileNamesOf(content);
  const holding = notices.filter(({ files }) => hasMark || files.every((name) => names.includes(name)));
  if (hasMark && !holding.length) return ["An attachment was left out."];
  return holding.map(({ words }) => words);
}

function Said({ content, children }) {
  const text = ownWords(content);
  return html`
    <${Attachments} parts=${mediaOf(content)} />
    <div class="row">
      <div class="actions">${children}</div>
      ${text && html`<div class="bubble" dir="auto">${text}</div>`}
    </div>
  `;
}

function Editor({ conversation, id, edit }) {
  const { text, media } = edit;
  const change = (changes) => conversation.draft.put("edits", id, { ...edit, ...changes });
  const close = () => conversation.draft.put("edits", id, undefined);
  const canSend = !conversation.run && Boolean(text.trim() || media.length);
  const send = () => canSend && conversation.redo(id, contentOfEdit(edit));
  const chip = (part) => html`
    <${RemovableFile} name=${nameOf(part)} onRemove=${() => change({ media: media.filter((each) => each !== part) })} />
  `;
  return html`
    <form class="editor" onSubmit=${submitted(send)} onKeyDown=${({ key }) => key === "Escape" && close()}>
      <div class="files">${media.map(chip)}</div>
      <textarea
        ref=${useFocus()}
        rows="3"
        dir="auto"
        aria-label="Edit your message"
        value=${text}
        onInput=${({ target }) => change({ text: target.value })}
        onKeyDown=${submitOnEnter}
      />
      <div class="buttons">
        <${Button} onClick=${close}>Cancel<//>
        <${Button} kind="primary" type="submit" aria-disabled=${!canSend}>Save and send<//>
      </div>
    </form>
  `;
}

/** The message that was sent, until the host is known to have it. */
export function Unsent({ conversation }) {
  const { unsent, run, draft, problem } = conversation;

  function discard() {
    draft.set({ outgoing: null });
    conversation.set({ problem: null });
    conversation.onSaved();
  }

  return html`
    <article class="message user unsent" aria-label="You"><${Said} content=${unsent.content} /></article>
    ${
      !run &&
      html`
        <${Note} tone="warn" role="alert">
          This message may not have arrived. ${problem?.message} Sending it again cannot make it count twice.
          <div class="buttons">
            <${Button} onClick=${discard}>Discard<//>
            <${Button} kind="primary" onClick=${() => conversation.sendAgain()}>Send again<//>
          </div>
        <//>
      `
    }
  `;
}
