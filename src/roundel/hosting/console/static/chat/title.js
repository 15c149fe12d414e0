// The conversation's title, and the way to change it. The tab never has it: Back would show it to the next user.
import { Button, IconButton, Problem, submitted } from "../ui/controls.js";
import { html, useLayoutEffect, useRef, useState, useStore } from "../view.js";

export function Title({ conversation, list }) {
  const { id, title, isStored, status } = useStore(conversation);
  // Null until the first rename, so that the button takes the focus only back from the form.
  const [isRenaming, setRenaming] = useState(null);
  const button = useRef();
  useLayoutEffect(() => void (isRenaming === false && button.current?.focus()), [isRenaming]);
  // A new thread has its title in the list before its first run has ended.
  const known = useStore(list).threads?.find((row) => row.id === id)?.title || title;

  async function rename(words) {
    await conversation.rename(words);
    list.setTitle(id, conversation.title);
    setRenaming(false);
  }

  if (isRenaming) return html`<${Renaming} title=${known} onRename=${rename} onClose=${() => setRenaming(false)} />`;
  return html`
    <h1 dir="auto">${known || (isStored ? "Conversation" : "New conversation")}</h1>
    ${
      isStored &&
      status === "ready" &&
      html`
        <${IconButton} icon="edit" label="Rename" kind="small" buttonRef=${button} onClick=${() => setRenaming(true)} />
      `
    }
  `;
}

function Renaming({ title, onRename, onClose }) {
  const [words, setWords] = useState(title);
  const [problem, setProblem] = useState(null);
  const field = useRef();
  useLayoutEffect(() => field.current.select(), []);
  const save = () => onRename(words).catch((error) => setProblem(error.message));
  return html`
    <form class="renaming" onSubmit=${submitted(save)} onKeyDown=${({ key }) => key === "Escape" && onClose()}>
      <input
        ref=${field}
        dir="auto"
        aria-label="Title"
        maxlength="200"
        value=${words}
        onInput=${({ target }) => setWords(target.value)}
      />
      <${Button} kind="primary" type="submit" disabled=${!words.trim()}>Save<//>
      <${IconButton} icon="close" label="Cancel" onClick=${onClose} />
      <${Problem}>${problem}<//>
    </form>
  `;
}
