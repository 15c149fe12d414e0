// Files on the page. Inline data and the host's references are shown. Other addresses are never fetched.
import { base64Of, inTurn, REFERENCE } from "../state/files.js";
import { IconButton } from "../ui/controls.js";
import { Icon } from "../ui/icons.js";
import { html, useEffect, useState } from "../view.js";
import { useReading } from "./context.js";

const label = (text) => html`
  <${Icon} name="file" />
  <span dir="auto">${text}</span>
`;
export const nameOf = ({ source, metadata }) => metadata?.filename ?? source.mimeType;

export function Attachments({ parts, children }) {
  if (!parts.length && !children) return null;
  // By place, since a stored file comes back under a reference.
  return html`
    <div class="files">
      ${parts.map((part, index) => html`<${Attachment} key="${index} ${nameOf(part)}" part=${part} />`)}${children}
    </div>
  `;
}

function Attachment({ part }) {
  const { fetchFile } = useReading();
  const { type, source } = part;
  const name = nameOf(part);
  const isReference = source.type !== "data" && REFERENCE.test(source.value);
  const [fetched, setFetched] = useState(null);
  useEffect(() => {
    if (!isReference || !fetchFile || type === "document") return;
    inTurn(async () => setFetched({ from: source.value, data: await base64Of(await fetchFile(source.value)) }));
  }, [source.value]);

  const data = source.type === "data" ? source.value : fetched?.from === source.value && fetched.data;
  if (data) return html`<${Inline} type=${type} name=${name} src="data:${source.mimeType};base64,${data}" />`;
  if (!isReference) return html`<span class="chip">${label(source.value)}</span>`;
  return html`
    <${Download} reference=${source.value} text=${name} filename=${part.metadata?.filename ?? "attachment"} />
  `;
}

function Inline({ type, name, src }) {
  const [isBroken, setBroken] = useState(false);
  if (type === "document" || isBroken) {
    return html`<a class="chip" href=${src} download=${name} title="Download">${label(name)}</a>`;
  }
  const props = { class: "media", src, title: name, onError: () => setBroken(true) };
  if (type === "image") return html`<img alt=${name} ...${props} />`;
  return type === "audio" ? html`<audio controls ...${props} />` : html`<video controls ...${props} />`;
}

/** Saves what a reference stands for. A plain link could not send the caller's key. */
export function Download({ reference, text, filename }) {
  const { fetchFile } = useReading();
  const [problem, setProblem] = useState(null);

  async function save() {
    try {
      const href = URL.createObjectURL(await fetchFile(reference));
      Object.assign(document.createElement("a"), { href, download: filename }).click();
      setTimeout(() => URL.revokeObjectURL(href), 60_000);
    } catch (error) {
      setProblem(error.message);
    }
  }

  if (!fetchFile) return html`<span class="chip">${label(text)}</span>`;
  return html`
    <button type="button" class="chip" title="Download" onClick=${save}>
      ${label(problem ? `${text}: ${problem}` : text)}
    </button>
  `;
}

/** A file of a message that is being written. */
export function RemovableFile({ name, isBusy, onRemove }) {
  return html`
    <span class="chip" aria-busy=${isBusy}>
      ${label(name)}${isBusy && html`<i class="spinner" />`}
      <${IconButton} icon="close" label="Remove ${name}" onClick=${onRemove} />
    </span>
  `;
}
