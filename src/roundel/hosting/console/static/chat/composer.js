// Where a message is written and files are attached. What it holds is the draft's.
import { attach } from "../state/files.js";
import { IconButton, Problem, submitOnEnter, submitted, unlessDoubleClick } from "../ui/controls.js";
import { html, useLayoutEffect, useRef } from "../view.js";
import { RemovableFile } from "./attachments.js";

/** On a touch screen, focus would cover the answer with a keyboard. */
export function focusComposer() {
  if (!matchMedia("(pointer: coarse)").matches) document.querySelector(".composer textarea")?.focus();
}

export function Composer({ conversation, maxBytes }) {
  const { agent, draft, run, interrupts } = conversation;
  const picker = useRef();
  const add = (files) => files.length > 0 && attach(conversation, [...files], maxBytes);
  useLayoutEffect(focusComposer, []);

  function onPick() {
    add(picker.current.files);
    picker.current.value = "";
  }

  function onDrop(event) {
    if (event.dataTransfer.files.length) event.preventDefault();
    add(event.dataTransfer.files);
  }

  function remove(id) {
    draft.set({ files: draft.files.filter((file) => file.id !== id) });
    focusComposer();
  }

  const chip = ({ id, name, part }) => html`
    <${RemovableFile} key=${id} name=${name} isBusy=${!part} onRemove=${() => remove(id)} />
  `;
  const placeholder = interrupts.length && !run ? "Answer the request above" : `Message ${agent.name}`;
  return html`
    <form
      class="composer"
      onSubmit=${submitted(() => conversation.send())}
      onDragOver=${(event) => event.preventDefault()}
      onDrop=${onDrop}
    >
      <${Problem}>${draft.problems.join("\n") || null}<//>
      <div class="files">${draft.files.map(chip)}</div>
      <div class="row">
        <${IconButton} icon="attach" label="Attach files" onClick=${() => picker.current.click()} />
        <textarea
          rows="1"
          dir="auto"
          aria-label="Message"
          placeholder=${placeholder}
          value=${draft.text}
          onInput=${({ target }) => draft.set({ text: target.value })}
          onKeyDown=${submitOnEnter}
          onPaste=${({ clipboardData }) => add(clipboardData.files)}
        />
        ${
          run
            ? html`
                <${IconButton}
                  key="stop"
                  icon="stop"
                  label="Stop"
                  kind="primary"
                  aria-disabled=${run.isStopping}
                  onClick=${unlessDoubleClick(() => conversation.stop())}
                />
              `
            : html`
                <${IconButton}
                  key="send"
                  icon="send"
                  label="Send"
                  kind="primary"
                  type="submit"
                  disabled=${!conversation.canSend}
                />
              `
        }
      </div>
      <input type="file" multiple hidden ref=${picker} onChange=${onPick} />
    </form>
  `;
}
