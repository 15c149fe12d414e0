// Reading from the admin API and acting on it, with the state that a screen draws meanwhile.
import { Store } from "../state/store.js";
import { useEffect, useMemo, useState, useStore } from "../view.js";

const REFRESH_MS = 4000;

/** A listing, as far as it has been read. `items` is null until the first page is there. */
export class Pages extends Store {
  items = null;
  next = null;
  error = null;
  isReadingMore = false;
  #count = 1;
  #reading = new AbortController();
  #viewers = 0;

  constructor(admin, path, query) {
    super();
    this.readPage = (cursor, signal) => admin.get(path, { ...query, cursor }, signal);
  }

  /** Keeps it up to date, until the function that it gives is called. */
  view() {
    this.#viewers += 1;
    this.refresh();
    return () => {
      this.#viewers -= 1;
      if (!this.#viewers) this.#reading.abort();
    };
  }

  /** Reads again as many pages as are shown. */
  refresh() {
    return this.#read([], null, this.#count);
  }

  async more() {
    if (this.isReadingMore) return;
    this.#count += 1;
    this.set({ isReadingMore: true });
    await this.#read(this.items, this.next, 1);
    this.set({ isReadingMore: false });
  }

  async #read(kept, cursor, count) {
    this.#reading.abort();
    this.#reading = new AbortController();
    const { signal } = this.#reading;
    const items = [...kept];
    try {
      // A page can be empty and still have a next one. That does not count.
      do {
        const page = await this.readPage(cursor, signal);
        items.push(...page.items);
        cursor = page.next;
        if (page.items.length) count -= 1;
      } while (cursor && count > 0);
      if (!signal.aborted) this.set({ items, next: cursor, error: null });
    } catch (error) {
      if (!signal.aborted) this.set({ error });
    }
    if (this.#viewers) later(() => this.refresh(), REFRESH_MS * this.#count, signal);
  }
}

/** Does `work` after a pause, unless `signal` has aborted by then. A hidden tab pauses again. */
function later(work, milliseconds, signal) {
  setTimeout(() => {
    if (signal.aborted) return;
    if (document.hidden) later(work, milliseconds, signal);
    else work();
  }, milliseconds);
}

/** Draws the component with these `Pages`, which may be null, and keeps them up to date. */
export function useViewed(pages) {
  useEffect(() => pages?.view(), [pages]);
  return useStore(pages);
}

/** A listing of the chosen tenant, unless the query names one. */
export function usePages(admin, path, query = {}) {
  const whole = { tenant: admin.tenant, ...query };
  return useViewed(useMemo(() => new Pages(admin, path, whole), [admin, path, JSON.stringify(whole)]));
}

/**
 * One answer, as `{value, error, again}`. A new `version` reads it again, and the old value stays meanwhile.
 * One that `isKeptFresh` is read as often as a list, so that is not for what the host audits.
 */
export function useRead(admin, path, query = {}, { version = null, isKeptFresh = false } = {}) {
  const url = admin.url(path, query);
  const [answer, setAnswer] = useState({});
  const [tries, setTries] = useState(0);
  const again = () => setTries((count) => count + 1);
  useEffect(() => {
    const reading = new AbortController();
    const keep = (update) => reading.signal.aborted || setAnswer(update);
    function fail(error) {
      // Only a refusal takes away what is shown, or what is being typed into it.
      const mayPass = error.status === 0 || error.status === 429 || error.status >= 500;
      keep((last) => ({ url, error, value: mayPass && last.url === url ? last.value : undefined }));
    }
    const read = admin.get(path, query, reading.signal).then((value) => keep({ url, value }), fail);
    if (isKeptFresh) read.then(() => later(again, REFRESH_MS, reading.signal));
    return () => reading.abort();
  }, [admin, url, version, tries]);
  return answer.url === url ? { ...answer, again } : { again };
}

/** `run(work)` does one thing at a time, and keeps the `problem` if it fails. */
export function useAction() {
  const action = useMemo(() => new Action(), []);
  return useStore(action);
}

class Action extends Store {
  isBusy = false;
  problem = null;

  async run(work) {
    if (this.isBusy) return;
    this.set({ isBusy: true, problem: null });
    try {
      await work();
      this.set({ isBusy: false });
    } catch (error) {
      this.set({ isBusy: false, problem: error.message });
    }
  }
}
