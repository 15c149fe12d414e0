// Shows text as Markdown, which the host renders. Text that it has not rendered yet is shown as it is.
import { MAX_CHARACTERS, renderMarkdown } from "../state/markdown.js";
import { html, useLayoutEffect, useRef } from "../view.js";
import { useReading } from "./context.js";

/** How a model cites passages: [1], or [1, 2]. */
export const MARKER = /[\[\u3010]\d+(?:, ?\d+)*[\]\u3011]/;
const RETRY_MS = 3000;
const LAST_BLOCKS = "p, ul, ol, li, blockquote, pre, pre > code, h1, h2, h3, h4";

const policy = globalThis.trustedTypes?.createPolicy("markdown", { createHTML: (markup) => markup });
const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/** Each of the `cited` numbers becomes a button, which calls `onCite(number, button)`. */
export function Markdown({ text, cited = [], onCite }) {
  const { api } = useReading();
  const element = useRef();
  const view = useRef();
  useLayoutEffect(() => {
    view.current ??= new MarkdownView(api, element.current);
    view.current.show(text, cited);
  }, [text, String(cited)]);
  const onClick = ({ target }) => target.matches(".cite") && onCite(target.textContent, target);
  return html`<div class="markdown" dir="auto" ref=${element} onClick=${onClick} />`;
}

/** It owns the element's children. */
class MarkdownView {
  #text = "";
  #cited = [];
  /** The start of the text that is shown as HTML, and the numbers that are buttons in it. */
  #shown = { text: "", cited: [] };
  #isRendering = false;
  #tail = Object.assign(document.createElement("span"), { className: "tail" });

  constructor(api, element) {
    Object.assign(this, { api, element });
    element.append(this.#tail);
  }

  show(text, cited) {
    this.#text = text.trimEnd();
    this.#cited = cited;
    this.#showTail();
    if (!this.#isRendering) this.#catchUp();
  }

  get #isBehind() {
    const isCurrent = this.#shown.text === this.#text && String(this.#shown.cited) === String(this.#cited);
    return !isCurrent && this.#text.length <= MAX_CHARACTERS && this.element.isConnected;
  }

  /** New HTML would take away the reader's selection, or the one that they are beginning to make. */
  get #isBeingSelected() {
    const selection = getSelection();
    const hasSelection = !selection.isCollapsed && selection.getRangeAt(0).intersectsNode(this.element);
    return hasSelection || this.element.matches(":active");
  }

  /** The pause grows with the text, so that a long answer costs the host no more each second than a short one. */
  async #catchUp() {
    this.#isRendering = true;
    while (this.#isBehind) {
      const text = this.#text;
      const markup = await renderMarkdown(this.api, text);
      while (this.#isBeingSelected) await pause(100);
      if (markup !== undefined) this.#showHtml(text, markup);
      await pause(markup === undefined ? RETRY_MS : 200 + text.length / 20);
    }
    this.#isRendering = false;
  }

  #showHtml(text, markup) {
    this.#shown = { text, cited: this.#cited };
    this.element.innerHTML = policy?.createHTML(markup) ?? markup;
    if (this.#cited.length) markCitations(this.element, this.#cited);
    // What comes next most often continues the last block.
    let last = this.element;
    while (last.lastElementChild?.matches(LAST_BLOCKS)) last = last.lastElementChild;
    if (last.matches("code")) last.textContent = last.textContent.replace(/\n$/, "");
    last.append(this.#tail);
    this.#showTail();
  }

  #showTail() {
    // A rejoined run says again what is already here.
    if (!this.#text.startsWith(this.#shown.text) && !this.#shown.text.startsWith(this.#text)) {
      this.#shown = { text: "", cited: [] };
      this.element.replaceChildren(this.#tail);
    }
    const rest = this.#text.slice(this.#shown.text.length);
    const words = this.#tail.firstChild;
    // Adding to a text leaves a selection in it alone.
    if (words && rest.startsWith(words.data)) words.appendData(rest.slice(words.length));
    else this.#tail.textContent = rest;
  }
}

function markCitations(element, cited) {
  const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
  const texts = [];
  while (walker.nextNode()) texts.push(walker.currentNode);
  for (const node of texts.filter((each) => !each.parentElement.closest("a, code"))) {
    const pieces = node.data.split(new RegExp(`(${MARKER.source})`));
    node.replaceWith(...pieces.flatMap((piece, index) => (index % 2 ? buttonsFor(piece, cited) : piece)));
  }
}

function buttonsFor(marker, cited) {
  const numbers = marker.match(/\d+/g);
  if (!numbers.every((number) => cited.includes(number))) return marker;
  return numbers.map((number) => {
    const properties = { type: "button", className: "cite", textContent: number, ariaLabel: `Source ${number}` };
    return Object.assign(document.createElement("button"), properties);
  });
}
