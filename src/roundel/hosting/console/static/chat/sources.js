// An answer's text with the sources that it cites. A source, or its number in the text, opens the passage.
import { IconButton } from "../ui/controls.js";
import { Icon } from "../ui/icons.js";
import { html, useLayoutEffect, useMemo, useRef, useState } from "../view.js";
import { Markdown, MARKER } from "./markdown.js";

const MARKERS_AHEAD = new RegExp(String.raw`^[^\p{L}\p{N}]*?((?:${MARKER.source}[ ,]*)+)`, "u");

export function CitedText({ text, citations }) {
  const sources = useMemo(() => sourcesOf(text, citations ?? []), [citations]);
  const [openKey, setOpenKey] = useState(null);
  const opener = useRef();
  const open = sources.find(({ key }) => key === openKey);

  function show(source, button) {
    opener.current = button;
    setOpenKey(source.key);
  }

  function close() {
    setOpenKey(null);
    opener.current.focus();
  }

  const chip = (source) => html`
    <button
      type="button"
      class="chip source"
      aria-expanded=${source === open}
      onClick=${({ currentTarget }) => (source === open ? close() : show(source, currentTarget))}
    >
      ${source.numbers.length ? html`<b>${source.numbers[0]}</b>` : html`<${Icon} name="file" />`}
      <span dir="auto">${source.label}</span>
    </button>
  `;
  const onCite = (number, button) =>
    show(
      sources.find(({ numbers }) => numbers.includes(number)),
      button,
    );
  return html`
    <${Markdown} text=${text} cited=${sources.flatMap(({ numbers }) => numbers)} onCite=${onCite} />
    ${sources.length > 0 && html`<div class="files" role="group" aria-label="Sources">${sources.map(chip)}</div>`}
    ${open && html`<${Passage} key=${open.key} source=${open} onClose=${close} />`}
  `;
}

function Passage({ source: { label, quote, url }, onClose }) {
  const element = useRef();
  useLayoutEffect(() => element.current.focus(), []);
  return html`
    <section
      class="passage"
      ref=${element}
      tabindex="-1"
      aria-label=${label}
      onKeyDown=${({ key }) => key === "Escape" && onClose()}
    >
      <header>
        <strong dir="auto">${label}</strong>
        <${IconButton} icon="close" label="Close the passage" kind="small" onClick=${onClose} />
      </header>
      ${quote && html`<blockquote dir="auto">${quote}</blockquote>`}
      ${/^https?:\/\//i.test(url) && html`<a href=${url} target="_blank" rel="noopener noreferrer">${url}</a>`}
    </section>
  `;
}

/** Each passage once, with the `numbers` by which the text cites it. */
function sourcesOf(text, citations) {
  const sources = new Map();
  for (const citation of citations) {
    const key = JSON.stringify([citation.url, citation.documentId, citation.quote]);
    if (!sources.has(key)) sources.set(key, { ...citation, key, label: labelOf(citation), numbers: [] });
    const number = numberOf(citation, citations, text);
    if (number) sources.get(key).numbers.push(number);
  }
  return [...sources.values()];
}

/** The numbers after a statement are its citations', in order. If they do not tally, none is taken for certain. */
function numberOf(citation, citations, text) {
  if (!citation.span) return null;
  const end = citation.span[1];
  const after = [...text].slice(end, end + 200).join(""); // the host counts code points
  const numbers = [...new Set(MARKERS_AHEAD.exec(after)?.[1].match(/\d+/g))];
  const ofStatement = citations.filter((each) => each.span?.[1] === end);
  return numbers.length === ofStatement.length ? numbers[ofStatement.indexOf(citation)] : null;
}

function labelOf({ title, documentId, url, heading, page }) {
  const name = title ?? documentId ?? url;
  const place = heading?.startsWith(name) ? heading : [name, heading].filter(Boolean).join(" > ");
  return page ? `${place}, page ${page}` : place;
}
