// Shows text as Markdown, which the host renders. Text that it has not rendered yet is shown as it is.
import { consoleUrl } from "./api.js";
import { h } from "./dom.js";

// The route's limits.
const MAX_TEXTS = 200;
const MAX_CHARACTERS = 50_000;

const RETRY_MS = 3000;

const policy = globalThis.trustedTypes?.createPolicy("markdown", { createHTML: (html) => html });

/** Renders for all views, in batches, one request at a time. */
export class Markdown {
  #waiting = [];
  #working = false;

  constructor(api) {
    this.api = api;
  }

  view() {
    return new MarkdownView(this);
  }

  /** The text's HTML, or undefined if the host did not give it. */
  render(text) {
    const html = new Promise((resolve) => this.#waiting.push({ text, resolve }));
    if (!this.#working) this.#work();
    return html;
  }

  async #work() {
    this.#working = true;
    await null; // so that the views of one drawing share a request
    while (this.#waiting.length) {
      const batch = this.#take();
      const body = { texts: batch.map(({ text }) => text) };
      const answer = this.api.request("POST", consoleUrl("markdown"), { body }).then((response) => response.json());
      const { html } = await answer.catch(() => ({ html: [] }));
      batch.forEach(({ resolve }, index) => resolve(html[index]));
    }
    this.#working = false;
  }

  /** The newest first, since those are on the screen. */
  #take() {
    const batch = [];
    let room = MAX_CHARACTERS;
    while (this.#waiting.length && batch.length < MAX_TEXTS && (room -= this.#waiting.at(-1).text.length) >= 0) {
      batch.push(this.#waiting.pop());
    }
    return batch;
  }
}

class MarkdownView {
  text = "";
  #source = "";
  #rendering = false;
  #tail = h("span.tail");
  element = h("div.markdown", { dir: "auto" }, this.#tail);

  constructor(markdown) {
    this.markdown = markdown;
  }

  show(text) {
    if (text === this.text) return;
    this.text = text;
    this.#showTail();
    if (!this.#rendering) this.#catchUp();
  }

  /** The pause grows with the text, so that a long answer costs the host no more each second than a short one. */
  async #catchUp() {
    this.#rendering = true;
    while (this.#source !== this.text.trimEnd() && this.text.length <= MAX_CHARACTERS) {
      const text = this.text.trimEnd();
      const html = await this.markdown.render(text);
      if (html !== undefined) this.#showHtml(text, html);
      await new Promise((resolve) => setTimeout(resolve, html === undefined ? RETRY_MS : 200 + text.length / 20));
      if (!this.element.isConnected) break;
    }
    this.#rendering = false;
  }

  #showHtml(source, html) {
    this.#source = source;
    this.element.innerHTML = policy?.createHTML(html) ?? html;
    // What comes next most often continues the last block.
    let last = this.element;
    while (last.lastElementChild?.matches("p, ul, ol, li, blockquote, pre, pre > code, h1, h2, h3, h4")) {
      last = last.lastElementChild;
    }
    if (last.matches("code")) last.textContent = last.textContent.replace(/\n$/, "");
    last.append(this.#tail);
    this.#showTail();
  }

  #showTail() {
    // A rejoined run says again what is already here.
    if (!this.text.startsWith(this.#source) && !this.#source.startsWith(this.text)) {
      this.#source = "";
      this.element.replaceChildren(this.#tail);
    }
    this.#tail.textContent = this.text.slice(this.#source.length).trimEnd();
  }
}
