// One agent's conversations, newest first.
import { threadsUrl } from "../api.js";
import { Store } from "./store.js";

const TYPING_PAUSE_MS = 200;

export class ThreadList extends Store {
  /** Null until the first page has come. */
  threads = null;
  next = null;
  search = "";
  problem = null;
  #latest = null;
  #typing;
  /** The search that `threads` are the result of. */
  #searched = "";

  constructor(api, agent) {
    super();
    Object.assign(this, { api, agent });
  }

  setSearch(search) {
    this.set({ search });
    clearTimeout(this.#typing);
    this.#typing = setTimeout(() => this.reload(), TYPING_PAUSE_MS);
  }

  /** Read the first page again. The older rows that are shown stay. */
  async reload() {
    const search = this.search.trim();
    const page = await this.#read({ search });
    if (!page) return;
    const shown = search === this.#searched ? (this.threads ?? []) : [];
    this.#searched = search;
    // The page joins on only if it ends among the rows that are shown.
    const last = page.threads.at(-1);
    const joint = shown.findIndex((row) => row.id === last?.id && row.updatedAt === last.updatedAt);
    const older = page.next && joint >= 0 ? shown.slice(joint + 1) : [];
    this.set({ threads: joined(page.threads, older), next: older.length ? this.next : page.next });
  }

  async readOlder() {
    const page = await this.#read({ search: this.#searched, cursor: this.next });
    if (page) this.set({ threads: joined(this.threads, page.threads), next: page.next });
  }

  /** A rename leaves a thread where it is, which may be past the first page. */
  setTitle(id, title) {
    this.set({ threads: this.threads?.map((row) => (row.id === id ? { ...row, title } : row)) ?? null });
  }

  async remove(id) {
    await this.api.request("DELETE", threadsUrl(this.agent, id));
    this.#latest = null;
    this.set({ threads: this.threads.filter((row) => row.id !== id) });
  }

  /** Null if it failed, or if a later request has taken its place. */
  async #read(query) {
    const request = Symbol();
    this.#latest = request;
    const page = await this.api.get(`${threadsUrl(this.agent)}?${new URLSearchParams(query)}`).catch((error) => error);
    if (request !== this.#latest) return null;
    this.set({ problem: page instanceof Error ? page.message : null });
    return page instanceof Error ? null : page;
  }
}

function joined(first, rest) {
  const ids = new Set(first.map((row) => row.id));
  return [...first, ...rest.filter((row) => !ids.has(row.id))];
}
