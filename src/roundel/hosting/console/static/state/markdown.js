// Has the host render Markdown: in batches, one request at a time.
import { consoleUrl } from "../api.js";

// The route's limits.
const MAX_TEXTS = 200;
export const MAX_CHARACTERS = 50_000;

const renderers = new WeakMap();

/** The text's HTML, or undefined if the host did not give it. */
export function renderMarkdown(api, text) {
  if (!renderers.has(api)) renderers.set(api, new Renderer(api));
  return renderers.get(api).render(text);
}

class Renderer {
  #waiting = [];
  #isWorking = false;

  constructor(api) {
    this.api = api;
  }

  render(text) {
    const html = new Promise((resolve) => this.#waiting.push({ text, resolve }));
    if (!this.#isWorking) this.#work();
    return html;
  }

  async #work() {
    this.#isWorking = true;
    await null; // so that the views of one drawing share a request
    while (this.#waiting.length) {
      const batch = this.#take();
      const html = await this.#ask(batch.map(({ text }) => text)).catch(() => []);
      batch.forEach(({ resolve }, index) => resolve(html[index]));
    }
    this.#isWorking = false;
  }

  async #ask(texts) {
    const response = await this.api.request("POST", consoleUrl("markdown"), { body: { texts }, isUrgent: false });
    return (await response.json()).html;
  }

  /** The newest first, since those are on the screen. */
  #take() {
    const batch = [];
    let room = MAX_CHARACTERS;
    while (this.#waiting.length && batch.length < MAX_TEXTS) {
      room -= this.#waiting.at(-1).text.length;
      if (room < 0) break;
      batch.push(this.#waiting.pop());
    }
    return batch;
  }
}
