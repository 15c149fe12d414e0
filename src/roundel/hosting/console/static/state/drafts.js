// All that the user has written and the host does not have yet. It outlives a reload, but not the tab.
import { newId, parseJson } from "../api.js";
import { Store } from "./store.js";
import { contentOf, mediaOf, textOf } from "./transcript.js";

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
  /** `{text, media}` by the id of the message that is being edited. Once it is sent, it has its run's `runId`. */
  edits: {},
  /** What is typed in each request's card, by the interrupt's id, and as a comment, by the answer's. */
  answers: {},
  comments: {},
  /** `{base, text}` while the state's editor is open, and `{base, value}` for an edit that waits for a run. */
  stateEditor: null,
  stateEdit: null,
  /** `{words, files}` for each notice of a left-out attachment, by its message's id. The host says each only once. */
  skipped: {},
});

export const contentOfEdit = ({ text, media }) => contentOf(text.trim(), media);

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

  /** An edit that says something else stays open: the run regenerates, or more has been typed since. */
  markEditSent({ id, content }, runId) {
    const edit = this.get("edits", id);
    const isWhatWasSent = edit && JSON.stringify(contentOfEdit(edit)) === JSON.stringify(content);
    if (isWhatWasSent) this.put("edits", id, { ...edit, runId });
  }

  /**
   * With the thread just read and at rest: forget what it has, and give back what its last run did not store.
   * Returns whether anything was given back.
   */
  settle(transcript, ending) {
    const isMessageBack = this.#settleOutgoing(transcript, ending);
    const isEditBack = this.#settleEdits(transcript, ending);
    return isMessageBack || isEditBack;
  }

  #settleOutgoing(transcript, ending) {
    if (!this.outgoing) return false;
    const isStored = transcript.byId.has(this.outgoing.message.id);
    const hasEnded = ending?.id === this.outgoing.runId;
    const isLost = !isStored && hasEnded && ending.status !== "finished";
    if (isLost) this.takeBack();
    else if (isStored || hasEnded) this.set({ outgoing: null });
    return isLost;
  }

  #settleEdits(transcript, ending) {
    // Had the edit been stored, the old answer would be gone.
    const storedNothing = ending?.status === "failed" && transcript.messages.at(-1)?.role === "assistant";
    const sent = Object.entries(this.edits).filter(([, edit]) => edit.runId);
    const isLost = (edit) => storedNothing && edit.runId === ending.id;
    for (const [id, edit] of sent) this.put("edits", id, isLost(edit) ? { ...edit, runId: undefined } : undefined);
    return sent.some(([, edit]) => isLost(edit));
  }

  /** The words of the messages that are being edited, and of the one in the box. */
  get unsentText() {
    const edits = Object.values(this.edits).filter((edit) => !edit.runId);
    return [...edits.map((edit) => edit.text), this.text].filter(Boolean).join("\n");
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
  #nextIds = new Map();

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
    if (!this.#nextIds.has(agent)) this.#nextIds.set(agent, this.#renewNextId(agent));
    return this.#nextIds.get(agent);
  }

  useUpNextId(agent) {
    this.#nextIds.delete(agent);
    sessionStorage.removeItem(this.#keyOf(agent, "next"));
  }

  /** A duplicated tab has a copy of the storage, and must not write to the same thread. So the draft gets a new id. */
  #renewNextId(agent) {
    const id = newId();
    const oldKey = this.#keyOf(agent, `thread ${sessionStorage.getItem(this.#keyOf(agent, "next"))}`);
    const stored = sessionStorage.getItem(oldKey);
    sessionStorage.removeItem(oldKey);
    sessionStorage.setItem(this.#keyOf(agent, "next"), id);
    if (stored) sessionStorage.setItem(this.#keyOf(agent, `thread ${id}`), stored);
    return id;
  }

  /** Move what was being written in a conversation that is gone to the next new one. Its files may have gone too. */
  moveToNext(agent, draft) {
    const next = this.of(agent, this.nextId(agent));
    const text = [next.text, draft.unsentText].filter(Boolean).join("\n");
    const problems = draft.files.map(({ name }) => `${name} was not attached: its conversation is gone.`);
    next.set({ text, problems });
    draft.set(blank());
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
