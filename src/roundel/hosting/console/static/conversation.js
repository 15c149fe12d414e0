// One thread: reads it, starts its runs and follows them. It fires "change" to be drawn and "saved" to be listed.
import { newId, readEvents, threadsUrl } from "./api.js";
import { patched } from "./patch.js";
import { Trace } from "./trace.js";
import { Transcript } from "./transcript.js";

const MAX_TRACES = 20;
const RECONNECTS = 8;
const LOOK_AGAIN_MS = 1500;

export class Conversation extends EventTarget {
  transcript = new Transcript();
  state = {};
  /** The user's version of the state, which goes with the next run. */
  editedState = undefined;
  interrupts = [];
  notices = [];
  traces = [];
  /** The latest progress message of each call, and each subagent's name, call and transcript. Neither is stored. */
  progress = new Map();
  subagents = new Map();
  /** `{id, accepted, stopping, reconnecting}` while a run is live. */
  run = null;
  /** `{message, retry}` */
  error = null;
  #left = new AbortController();
  #loading = false;
  #nextLook;

  /** With no `id`, it is a new thread. `status` is "loading", "ready", "missing" or "failed". */
  constructor(api, agent, id) {
    super();
    Object.assign(this, { api, agent, id: id ?? newId(), stored: Boolean(id), status: id ? "loading" : "ready" });
  }

  /** Stop listening. A live run goes on without the page. */
  leave() {
    this.#left.abort();
    clearTimeout(this.#nextLook);
  }

  /** Read the thread, and rejoin its run if it has one. */
  async load() {
    // Two listeners to one run would each add its words.
    if (this.run || this.#loading) return;
    this.#loading = true;
    try {
      const thread = await this.#read();
      this.#set({ status: "ready", error: null });
      if (thread.activeRunId) await this.#follow(this.#begin(thread.activeRunId, true));
    } catch (error) {
      const status = error.status === 404 ? "missing" : this.status === "ready" ? "ready" : "failed";
      this.#set({ status, error: { message: error.message, retry: () => this.load() } });
    } finally {
      this.#loading = false;
    }
  }

  // These resolve to whether the host took the request. The host has the history, so only what is new is sent.

  send(content) {
    const message = { id: newId(), role: "user", content };
    return this.#start({ messages: [message] }, [...this.transcript.messages, message]);
  }

  /** Answer a user's message again, on a new branch. With other content, that is an edit. */
  redo(id, content) {
    const { messages } = this.transcript;
    const message = { id, role: "user", content };
    const before = messages.slice(
      0,
      messages.findIndex((each) => each.id === id),
    );
    return this.#start({ messages: [message] }, [...before, message]);
  }

  answer(interruptId, status, payload) {
    return this.#start({ messages: [], resume: [{ interruptId, status, payload }] });
  }

  /** A request with nothing new makes the host go on from the last step that it saved. */
  goOn(resume) {
    return this.#start({ messages: [], resume });
  }

  async stop() {
    const { run } = this;
    if (!run || run.stopping) return;
    run.stopping = true;
    this.#set({});
    if (run.accepted) await this.#cancel(run);
  }

  editState(editedState) {
    this.#set({ editedState });
  }

  async #cancel(run) {
    try {
      await this.api.request("POST", threadsUrl(this.agent, this.id, "runs", run.id, "cancel"));
    } catch (error) {
      run.stopping = false;
      this.#set({ error: { message: `The run was not stopped. ${error.message}` } });
    }
  }

  async #start(input, shown = this.transcript.messages) {
    if (this.run || this.#loading) return false;
    const { interrupts, editedState, transcript } = this;
    const before = transcript.messages;
    const run = this.#begin(newId(), false);
    transcript.replace(shown);
    this.#set({ interrupts: [] });
    const body = { threadId: this.id, runId: run.id, protocolVersion: "1.0", state: editedState, ...input };
    // Leaving does not abort this request: nobody would know whether the host had taken the message.
    const options = { body, headers: { "X-Roundel-Detach": "true" } };
    let response;
    try {
      response = await this.api.request("POST", this.agent.url, options);
    } catch (error) {
      transcript.replace(before);
      this.traces.pop();
      const retry = error.status === 409 ? () => this.load() : null;
      this.#set({ run: null, interrupts, error: { message: error.message, retry, label: "Show that run" } });
      return false;
    }
    run.accepted = true;
    this.#set({ stored: true, state: editedState ?? this.state, editedState: undefined });
    this.dispatchEvent(new Event("saved"));
    if (run.stopping) this.#cancel(run);
    this.#follow(run, response, input.resume);
    return true;
  }

  #begin(id, rejoined) {
    const trace = new Trace(id, rejoined);
    const run = { id, trace, accepted: rejoined, lastEventId: null };
    this.#set({ run, error: null, notices: [], traces: [...this.traces.slice(1 - MAX_TRACES), trace] });
    return run;
  }

  async #follow(run, response, resume) {
    let ending;
    try {
      ending = await this.#listen(run, response);
      const retry = () => this.goOn(resume);
      this.error = ending.type === "RUN_ERROR" ? { message: ending.message, retry } : null;
      await this.#read();
    } catch (error) {
      run.trace.close("disconnected");
      if (ending?.code === "lease_lost" && error.status === 404) this.status = "missing";
      this.error ??= { message: error.message, retry: () => this.load(), label: "Reconnect" };
    }
    this.#set({ run: null });
    this.dispatchEvent(new Event("saved"));
  }

  /** The run's terminal event. A stream that breaks is rejoined after its last event. */
  async #listen(run, response) {
    const { signal } = this.#left;
    const url = threadsUrl(this.agent, this.id, "runs", run.id, "events");
    for (let failures = 0; ; failures++, response = null) {
      try {
        const headers = run.lastEventId ? { "Last-Event-ID": run.lastEventId } : {};
        response ??= await this.api.request("GET", url, { headers, signal });
        run.reconnecting = false;
        let ending;
        for await (const { id, event } of readEvents(response, signal)) {
          if (id) [run.lastEventId, failures] = [id, 0];
          this.#apply(event, run.trace);
          if (event.type === "RUN_FINISHED" || event.type === "RUN_ERROR") ending = event;
        }
        if (ending) return ending;
      } catch (error) {
        if (signal.aborted || (error.status >= 400 && error.status < 500)) throw error;
      }
      if (failures >= RECONNECTS) throw new Error("The connection was lost. The run may still be going on.");
      run.reconnecting = true;
      this.#set({});
      await new Promise((resolve) => setTimeout(resolve, Math.min(250 * 2 ** failures, 5000)));
    }
  }

  #apply(event, trace) {
    const { type, subagentRunId } = event;
    if (type === "SUBAGENT_STARTED" && !this.subagents.has(subagentRunId)) {
      const subagent = { name: event.name, callId: event.parentToolCallId, transcript: new Transcript() };
      this.subagents.set(subagentRunId, subagent);
    }
    const { transcript } = this.subagents.get(subagentRunId) ?? this;
    transcript.apply(event);
    trace.add(event, (id) => transcript.calls.get(id)?.function.name ?? "Tool");
    if (type === "STATE_SNAPSHOT") this.state = event.snapshot;
    if (type === "STATE_DELTA") this.state = patched(this.state, event.delta);
    if (event.activityType === "progress") this.progress.set(event.content.toolCallId, event.content.message);
    if (type === "CUSTOM" && event.name === "roundel.notice") this.notices.push(event.value.message);
    this.#set({});
  }

  async #read() {
    const thread = await this.api.get(threadsUrl(this.agent, this.id), { signal: this.#left.signal });
    this.transcript.replace(thread.messages);
    Object.assign(this, { state: thread.state, interrupts: thread.interrupts });
    clearTimeout(this.#nextLook);
    if (thread.waiting.length || thread.takenOverBy) this.#lookLater();
    return thread;
  }

  /** Staff or a job will add to the thread. It is polled, since a stream would hold one of a browser's six sockets. */
  #lookLater() {
    clearTimeout(this.#nextLook);
    if (this.#left.signal.aborted) return;
    this.#nextLook = setTimeout(async () => {
      const isIdle = () => !this.run && !document.hidden;
      const thread = isIdle() && (await this.api.get(threadsUrl(this.agent, this.id)).catch((error) => error));
      const isGone = thread.status === 404;
      const hasNews = thread.messages && thread.messages.at(-1)?.id !== this.transcript.messages.at(-1)?.id;
      if (!isIdle() || !(hasNews || isGone)) return this.#lookLater();
      this.notices = [];
      this.load();
    }, LOOK_AGAIN_MS);
  }

  #set(changes) {
    Object.assign(this, changes);
    if (!this.#left.signal.aborted) this.dispatchEvent(new Event("change"));
  }
}
