// Somebody else's thread, kept live. The host records each read in the audit log, so it is streamed and not polled.
import { pauseAfter, readEvents } from "../api.js";
import { Store } from "../state/store.js";
import { Transcript } from "../state/transcript.js";
import { path } from "./admin.js";

export class WatchedThread extends Store {
  /** What the host last said of it, or null. */
  thread = null;
  transcript = new Transcript();
  /** The cursor of the messages before those in the transcript. */
  earlier = null;
  liveRunId = null;
  /** Why it is not being followed. */
  error = null;
  #admin;

  constructor(admin, key) {
    super();
    this.#admin = admin;
    this.path = path`/threads/${key}`;
  }

  /** Follows it until `signal` aborts, or the host refuses. */
  async watch(signal) {
    let failures = 0;
    while (!signal.aborted) {
      try {
        await this.#follow(signal);
        failures = 0;
      } catch (error) {
        if (signal.aborted) return;
        const isFinal = [403, 404].includes(error.status);
        this.set(isFinal ? { error, thread: null } : { error, liveRunId: null });
        if (isFinal) return;
        failures += 1;
      }
      await pauseAfter(failures);
    }
  }

  async readEarlier() {
    const before = this.earlier;
    const page = await this.#admin.get(`${this.path}/messages`, { before });
    if (before !== this.earlier) return;
    this.transcript.replace([...page.messages, ...this.transcript.messages]);
    this.set({ earlier: page.earlier });
  }

  async #follow(signal) {
    const attempt = new AbortController();
    const either = AbortSignal.any([signal, attempt.signal]);
    try {
      // The stream is opened before the read, so that no turn falls between them.
      const response = await this.#admin.api.request("GET", this.#admin.url(`${this.path}/events`), { signal: either });
      await this.#read(either);
      for await (const { event } of readEvents(response, either)) await this.#apply(event, either);
    } finally {
      attempt.abort();
    }
  }

  async #apply(event, signal) {
    if (event.subagentRunId) return;
    if (event.type === "RUN_STARTED") return this.set({ liveRunId: event.runId });
    if (event.type === "RUN_ERROR" || event.type === "RUN_FINISHED") return this.#read(signal);
    if (event.type === "MESSAGES_SNAPSHOT") this.earlier = null;
    this.transcript.apply(event);
    this.set();
  }

  /** The last page takes the place of the transcript's end. Earlier pages stay, unless the branch has changed there. */
  async #read(signal) {
    const thread = await this.#admin.get(this.path, {}, signal);
    const { messages } = this.transcript;
    const start = messages.findIndex((message) => message.id === thread.messages[0]?.id);
    const kept = messages.slice(0, Math.max(start, 0));
    this.transcript.replace([...kept, ...thread.messages]);
    const earlier = kept.length ? this.earlier : thread.earlier;
    this.set({ thread, earlier, liveRunId: thread.activeRunId, error: null });
  }
}
