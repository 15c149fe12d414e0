// Adding files as documents, one at a time, with each one's outcome.
import { base64Of } from "../state/files.js";
import { Button } from "../ui/controls.js";
import { Icon } from "../ui/icons.js";
import { html, useRef, useState } from "../view.js";
import { counted } from "./format.js";

const MOST_BYTES = 32 * 2 ** 20;

function causeOf(error) {
  if (error instanceof DOMException) return "It could not be read. If it is a folder, add the files that are in it.";
  if (error.status === 413) return "It is larger than this server takes. Split it, or save it without its pictures.";
  return error.message;
}

/** `add` sends one document, and gives the response. */
export function Upload({ add, onAdded }) {
  const picker = useRef();
  const queue = useRef(Promise.resolve());
  const [outcomes, setOutcomes] = useState(new Map());
  const tell = (name, outcome) => setOutcomes((earlier) => new Map(earlier).set(name, outcome));

  async function upload(file) {
    try {
      if (file.size > MOST_BYTES) throw new Error("A document may have 32 MiB at most.");
      // A Mac can spell "ü" as two characters, and the same name from elsewhere must still replace the document.
      const response = await add({ id: file.name.normalize(), data: await base64Of(file) });
      const { isChanged, passages, note } = await response.json();
      const text = isChanged ? `Added, with ${counted(passages, "passage")}.` : "It is already here, unchanged.";
      tell(file.name, { text: note ? `${text} ${note}` : text });
      onAdded();
    } catch (error) {
      tell(file.name, { text: `Not added. ${causeOf(error)}`, hasFailed: true });
    }
  }

  function take(files) {
    for (const file of files) {
      tell(file.name, { text: "Adding…" });
      queue.current = queue.current.then(() => upload(file));
    }
  }

  function onPick({ target }) {
    take(target.files);
    target.value = "";
  }

  function onDrop(event) {
    event.preventDefault();
    take(event.dataTransfer.files);
  }

  const line = ([name, { text, hasFailed }]) => html`
    <p class=${hasFailed ? "problem" : "hint"}><strong><bdi>${name}</bdi></strong>: ${text}</p>
  `;
  return html`
    <div class="drop" onDragOver=${(event) => event.preventDefault()} onDrop=${onDrop}>
      <${Button} kind="primary" onClick=${() => picker.current.click()}>
        <${Icon} name="plus" />
        Add documents
      <//>
      <p class="hint">
        Or drop Markdown, text, HTML, Word or PDF files here. A file replaces the document of the same name.
      </p>
      <input ref=${picker} type="file" multiple hidden onChange=${onPick} />
    </div>
    <div class="uploads" role="status">${[...outcomes].map(line)}</div>
  `;
}
