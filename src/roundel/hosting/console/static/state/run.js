// One run, as the page follows it.
import { pauseAfter, readEvents } from "../api.js";

const RECONNECTS = 8;
const MAX_EVENTS = 2000;
const DELAYS = ["model_retry", "model_silent"];

export const isNotice = (event) => event.type === "CUSTOM" && event.name === "roundel.notice";
export const tellsOfDelay = (event) => isNotice(event) && DELAYS.includes(event.value.code);

export class Run {
  /** "sending" until the host has taken it, then "live", or "reconnecting" while its stream is broken. */
  phase = "sending";
  isStopping = false;
  /** Whether its request has been sent before, with no answer. */
  isRepeat = false;
  /** `{at, event}` for the inspector, with milliseconds since the page first knew of the run. */
  events = [];
  dropped = 0;
  /** The terminal event. */
  end = null;
  began = Date.now();
  heardAt = this.began;
  /** Why nothing has come since then, if the host has said. */
  delay = null;
  /** Gives up on the request that starts it. */
  sending = new AbortController();
  #lastEventId = null;

  /** `input` is what this page asked for. A run that began elsewhere has none. */
  constructor(id, input = null) {
    this.id = id;
    this.input = input;
  }

  /** `{id, status, code, message}`, as a read of the thread gives it. */
  get ending() {
    const { type, outcome, code, message } = this.end;
    if (type === "RUN_ERROR") return { id: this.id, status: "failed", code, message };
    return { id: this.id, status: outcome?.type === "cancelled" ? "cancelled" : "finished" };
  }

  /** Until the terminal event. With no `response`, or if that breaks, it rejoins at `url` after the last event. */
  async listen(api, url, { response, signal, onEvent, onBreak }) {
    let failures = 0;
    for (;;) {
      try {
        const headers = this.#lastEventId ? { "Last-Event-ID": this.#lastEventId } : {};
        response ??= await api.request("GET", url, { headers, signal });
        this.phase = "live";
        for await (const { id, event } of readEvents(response, signal)) {
          if (id) failures = 0;
          this.#note(id, event);
          onEvent(event);
        }
      } catch (error) {
        const isRefusal = error.status >= 400 && error.status < 500;
        if (signal.aborted || isRefusal) throw error;
      }
      if (this.end) return;
      if (failures >= RECONNECTS) throw new Error("The connection was lost. The answer may still be coming.");
      response = null;
      this.phase = "reconnecting";
      onBreak();
      await pauseAfter(failures++);
    }
  }

  #note(id, event) {
    this.#lastEventId = id ?? this.#lastEventId;
    this.delay = tellsOfDelay(event) ? event.value.message : null;
    if (!this.delay) this.heardAt = Date.now();
    this.events.push({ at: Date.now() - this.began, event });
    if (this.events.length > MAX_EVENTS) {
      this.events.shift();
      this.dropped++;
    }
    if (event.type === "RUN_FINISHED" || event.type === "RUN_ERROR") this.end = event;
  }
}
