// Tells of turns that begin elsewhere: in another tab, by staff, or by the application.
import { pauseAfter, readEvents } from "../api.js";

/** A browser has six sockets for a host, so only a tab that can be seen holds one. */
export class Watcher {
  #isWanted = false;
  #watching = null;

  /** `onNews` is called whenever the thread may have changed. The watcher lasts until `signal` aborts. */
  constructor(api, url, onNews, signal) {
    Object.assign(this, { api, url, onNews, signal });
    document.addEventListener("visibilitychange", () => this.#update(), { signal });
    signal.addEventListener("abort", () => this.#update());
  }

  start() {
    this.#isWanted = true;
    this.#update();
  }

  stop() {
    this.#isWanted = false;
    this.#update();
  }

  #update() {
    if (!this.#isWanted || document.hidden || this.signal.aborted) {
      this.#watching?.abort();
      this.#watching = null;
    } else if (!this.#watching) {
      this.#watching = new AbortController();
      this.#watch(this.#watching.signal);
    }
  }

  async #watch(signal) {
    let failures = 0;
    while (!signal.aborted) {
      try {
        const response = await this.api.request("GET", this.url, { signal });
        this.onNews(); // of whatever came while nobody watched
        for await (const { event } of readEvents(response, signal)) {
          failures = 0;
          if (event.type.startsWith("RUN_")) this.onNews();
        }
      } catch {
        // The user asked for nothing, so there is nothing to report. It is tried again.
      }
      await pauseAfter(failures++);
    }
  }
}
