// All that the user has written and the host does not have yet. It outlives a reload, but not the tab.
import { newId, parseJson } from "../api.js";
import { Store } from "./store.js";
import { mediaOf, textOf } from "./transcript.js";

// Two hosts can share an origin.
const PREFIX = `roundel.draft ${location.pathname} `;

const blank = () => ({
  /** The message box: its text, and its files as `{id, name, part}`. One that is on its way up has no `part`. */
  text: "",
  files: [],
  /** `{runId, message}` from Send until the thread is known to have that message. */
  outgoing: null,
  /** Whether a message was sent to a thread that the host may not have. */
  isNew: false,
  /** `{text, media}` by the id of the message that is being edited. */
  edits: {},
  /** What is typed in each request's card, by the interrupt's id, and as a comment, by the answer's. */
  answers: {},
  comments: {},
  /** `{base, text}` while the state's editor is open, and `{base, value}` for an edit that waits for a run. */
  stateEditor: null,
  stateEdit: null,
  /** The notices of attachments that were left out, by their message's id. The host says each only once. */
  skipped: {},
});

/** One conversation's. */
export class Draft extends Store {
  #key;

  constructor(key) {
    super();
    this.#key = key;
    Object.assign(this, blank(), parseJson(sessionStorage.getItem(key) ?? "{}"));
    const cutOff = this.files.filter((file) => !file.part);
    this.files = this.files.filter((file) => file.part);
    /** Why files were not attached. */
    this.problems = cutOff.map(({ name }) => `${name} was not attached: the page was left during its upload.`);
  }

  set(changes) {
    super.set(changes);
    if (!this.#key) return;
    const json = JSON.stringify(Object.fromEntries(Object.keys(blank()).map((name) => [name, this[name]])));
    sessionStorage.removeItem(this.#key);
    try {
      if (json !== JSON.stringify(blank())) sessionStorage.setItem(this.#key, json);
    } catch {
      // The storage is full, so this draft lasts only as long as the page.
    }
  }

  /** Set one entry of `edits`, `answers`, `comments` or `skipped`. With no value, remove it. */
  put(field, id, value) {
    const entries = { ...this[field], [id]: value };
    if (value === undefined) delete entries[id];
    this.set({ [field]: entries });
  }

  get(field, id) {
    return Object.hasOwn(this[field], id) ? this[field][id] : undefined;
  }

  /** Put the outgoing message back in the message box, before whatever has been typed since. */
  takeBack() {
    if (!this.outgoing) return;
    const { content } = this.outgoing.message;
    const text = [textOf(content), this.text].filter(Boolean).join("\n");
    const files = mediaOf(content).map((part) => ({ id: newId(), name: part.metadata.filename, part }));
    this.set({ text, files: [...files, ...this.files], outgoing: null });
  }

  /** Nothing of it is stored again, not even by a request that is still on its way. */
  discard() {
    this.set(blank());
    this.#key = null;
  }
}

/** One caller's. */
export class Drafts {
  #prefix;
  #open = new Map();

  constructor({ tenant, user }) {
    this.#prefix = `${PREFIX}${JSON.stringify([tenant, user])} `;
  }

  of(agent, threadId) {
    const key = this.#keyOf(agent, `thread ${threadId}`);
    if (!this.#open.has(key)) this.#open.set(key, new Draft(key));
    return this.#open.get(key);
  }

  /** The id that the agent's next new conversation will have. It stays the same until `useUpNextId`. */
  nextId(agent) {
    const key = this.#keyOf(agent, "next");
    if (!sessionStorage.getItem(key)) sessionStorage.setItem(key, newId());
    return sessionStorage.getItem(key);
  }

  useUpNextId(agent) {
    sessionStorage.removeItem(this.#keyOf(agent, "next"));
  }

  /** `{id, title}` of each conversation whose first message may not have reached the host. */
  unsent(agent) {
    const start = this.#keyOf(agent, "thread ");
    const ids = keysFrom(start).map((key) => key.slice(start.length));
    return ids.flatMap((id) => {
      const { isNew, outgoing, text } = this.of(agent, id);
      const title = outgoing ? textOf(outgoing.message.content) : text;
      return isNew && (outgoing || text) ? [{ id, title }] : [];
    });
  }

  /** For when the caller leaves. */
  discard() {
    for (const draft of this.#open.values()) draft.discard();
    for (const key of keysFrom(this.#prefix)) sessionStorage.removeItem(key);
  }

  /** For when somebody signs in to a tab that another has used. */
  discardOthers() {
    for (const key of keysFrom(PREFIX)) if (!key.startsWith(this.#prefix)) sessionStorage.removeItem(key);
  }

  #keyOf(agent, name) {
    return `${this.#prefix}${JSON.stringify(agent.path)} ${name}`;
  }
}

const keysFrom = (start) => Object.keys(sessionStorage).filter((key) => key.startsWith(start));
