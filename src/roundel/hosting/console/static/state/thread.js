// What the page knows of one conversation: from reads of its thread, and from its runs' events.
import { threadsUrl } from "../api.js";
import { patched } from "./shared-state.js";
import { Store } from "./store.js";
import { Transcript } from "./transcript.js";

const PAGE = 50;

export class Thread extends Store {
  transcript = new Transcript();
  title = "";
  state = {};
  /** These are as a read of the thread gives them. */
  interrupts = [];
  answered = [];
  alreadyRan = [];
  waiting = [];
  takenOverBy = null;
  /** The cursor of the messages before those that are here. */
  earlier = null;
  /** Where other branches leave this one, by the id of the message that follows, or null at the end. */
  forks = new Map();
  /** `{rating, comment}` by the answer's id. */
  ratings = new Map();
  /** Each call's latest progress message, and the subagent that it runs, by its id. The host stores neither. */
  progress = new Map();
  subagents = new Map();
  #speakers = new Map();
  /** It counts every `set`, so that a view can skip what has not changed. */
  revision = 0;
  #frame = null;
  #lastRating = Promise.resolve();

  constructor(api, agent, id) {
    super();
    Object.assign(this, { api, agent, id });
  }

  set(changes) {
    this.revision++;
    super.set(changes);
  }

  /** Take in an event. Many can come between two frames, so subscribers are told once for each frame. */
  apply(event) {
    const { type, subagentRunId } = event;
    if (type === "SUBAGENT_STARTED" && !this.#speakers.has(subagentRunId)) {
      const subagent = { name: event.name, transcript: new Transcript() };
      this.#speakers.set(subagentRunId, subagent);
      this.subagents.set(event.parentToolCallId, subagent);
    }
    const { transcript } = this.#speakers.get(subagentRunId) ?? this;
    transcript.apply(event);
    if (type === "MESSAGES_SNAPSHOT") this.earlier = null;
    if (type === "STATE_SNAPSHOT") this.state = event.snapshot;
    if (type === "STATE_DELTA") this.state = patched(this.state, event.delta);
    if (event.activityType === "progress") this.progress.set(event.content.toolCallId, event.content.message);
    this.#frame ??= requestAnimationFrame(() => {
      this.#frame = null;
      super.set();
    });
  }

  /** The message at which this branch last left another, if it is here. */
  get lastForkId() {
    const id = [...this.forks.keys()].at(-1);
    return this.transcript.byId.has(id) ? id : null;
  }

  /** The messages that every branch at this fork has. */
  sharedAt(forkId) {
    return this.transcript.before(forkId) ?? this.transcript.messages;
  }

  /** Whether a person is being asked for something after this fork. What was asked before it is on every branch. */
  asksAfter(forkId) {
    const shared = this.sharedAt(forkId);
    const sharedCalls = new Set(shared.flatMap(({ toolCalls = [] }) => toolCalls.map(({ id }) => id)));
    const ofStaff = this.waiting.filter(({ kind, toolCallId }) => kind !== "result" && !sharedCalls.has(toolCallId));
    return this.interrupts.length > 0 || ofStaff.length > 0;
  }

  url(...parts) {
    return threadsUrl(this.agent, this.id, ...parts);
  }

  /** The thread with its last page of messages, or with all its pages back to the message `backTo`. */
  async readEnd(signal, backTo) {
    const read = await this.api.get(`${this.url()}?limit=${PAGE}`, { signal });
    while (backTo && read.earlier && !read.messages.some(({ id }) => id === backTo)) {
      const page = await this.#readPage(read.earlier, signal);
      Object.assign(read, { messages: [...page.messages, ...read.messages], earlier: page.earlier });
    }
    return read;
  }

  #readPage(before, signal) {
    return this.api.get(`${this.url()}?${new URLSearchParams({ limit: PAGE, before })}`, { signal });
  }

  /** Take in what `readEnd` gave. Earlier pages stay, if it follows on from them. */
  takeIn({ messages, earlier, title, state, interrupts, answered, alreadyRan, waiting, takenOverBy }) {
    const before = earlier && this.transcript.before(messages[0]?.id);
    if (before?.length) {
      this.transcript.replace([...before, ...messages]);
    } else {
      this.transcript.replace(messages);
      this.earlier = earlier;
    }
    this.set({ title, state, interrupts, answered, alreadyRan, waiting, takenOverBy });
  }

  async readEarlier() {
    const before = this.earlier;
    const page = await this.#readPage(before);
    if (before !== this.earlier) return;
    this.transcript.replace([...page.messages, ...this.transcript.messages]);
    this.set({ earlier: page.earlier });
  }

  async readForks(signal) {
    const { forks } = await this.api.get(this.url("branches"), { signal });
    this.set({ forks: new Map(forks.map((fork) => [fork.messageId, fork])) });
  }

  async readRatings(signal) {
    const { feedback } = await this.api.get(this.url("feedback"), { signal });
    const stored = feedback.map((each) => [each.messageId, each]);
    this.set({ ratings: new Map([...stored, ...this.ratings]) });
  }

  /** `rating` is "up", "down", or null to take one back. */
  async rate(messageId, rating, comment = "") {
    const send = () => this.api.request("POST", this.url("feedback"), { body: { messageId, rating, comment } });
    // The last to arrive counts, so none may overtake another.
    this.#lastRating = this.#lastRating.then(send, send);
    await this.#lastRating;
    this.ratings.set(messageId, { rating, comment });
    this.set();
  }
}
