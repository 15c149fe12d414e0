// Who the caller is, and what they may use.
import { Api, consoleUrl } from "../api.js";
import { address, go } from "./address.js";
import { Drafts } from "./drafts.js";
import { Store } from "./store.js";

// Two hosts can share an origin, and neither may be sent the other's key.
const KEY = `roundel.key ${location.pathname}`;
const NOT_ACCEPTED = "That key or token was not accepted.";

export class Account extends Store {
  /** "loading", "signed out", "signed in", "forbidden" or "failed". */
  status = "loading";
  problem = null;
  settings = null;
  /** One caller's `{id, api, listing, drafts, office}`. `office` is the staff's module, for those who may use it. */
  visit = null;
  /** Null while the key works. Then "noticed", and "asking" while the user is asked for another. */
  expiry = null;
  #waiting = [];
  #attempt = null;
  /** Where each of the demo's callers last was. */
  #places = new Map();

  get key() {
    return sessionStorage.getItem(KEY) ?? this.settings?.demoKeys[0]?.[1] ?? null;
  }

  /** Whether the demo's switch has been used. */
  get hasSwitched() {
    return this.#places.size > 0;
  }

  async start() {
    try {
      this.settings ??= await new Api().get(consoleUrl("settings"));
    } catch (error) {
      return this.set({ status: "failed", problem: error.message });
    }
    if (!this.key && this.settings.needsKey) this.set({ status: "signed out" });
    else await this.signIn(this.key);
  }

  /** The same caller goes on where they were. With no key, the browser's cookies are tried. */
  async signIn(key, onEntered) {
    const attempt = Symbol();
    this.#attempt = attempt;
    const found = await lookUp(key).catch((error) => error);
    if (attempt !== this.#attempt) return;
    if (found instanceof Error) return this.#refused(key, found);
    if (key) sessionStorage.setItem(KEY, key);
    if (this.visit?.id === JSON.stringify(found.listing.caller) && this.expiry) return this.#renewed(key);
    this.#enter(key, found);
    onEntered?.(found);
  }

  signOut() {
    this.visit?.drafts.discard();
    sessionStorage.removeItem(KEY);
    go({}, { replace: true });
    this.set({ status: "loading", visit: null, expiry: null, problem: null });
    this.start();
  }

  /** Become another of the demo's callers, and return to where they were. Staff begin on their first screen. */
  switchTo(key) {
    this.#places.set(this.key, Object.fromEntries(address.params));
    this.signIn(key, ({ listing, office }) => {
      const [screen] = office?.screens(listing) ?? [];
      go(this.#places.get(key) ?? { office: screen?.id }, { replace: true });
    });
  }

  #enter(key, { listing, office }) {
    const api = new Api(key, (isUrgent) => this.#renew(api, isUrgent));
    const drafts = new Drafts(listing.caller);
    if (!this.settings.demoKeys.length) {
      if (this.visit) go({}, { replace: true });
      this.visit?.drafts.discard();
      drafts.discardOthers();
    }
    this.#waiting = [];
    const visit = { id: JSON.stringify(listing.caller), api, listing, drafts, office };
    this.set({ status: "signed in", visit, expiry: null, problem: null });
  }

  #refused(key, error) {
    const problem = error.status === 401 ? key && NOT_ACCEPTED : error.message;
    if (this.expiry) return this.set({ problem: problem || "You are still signed out." });
    if (error.status === 401) sessionStorage.removeItem(KEY);
    const status = { 401: "signed out", 403: "forbidden" }[error.status] ?? "failed";
    this.set({ status, problem, visit: null });
  }

  /** A request of a caller who has left waits for ever, so that it never goes out with another's key. */
  #renew(api, isUrgent) {
    return new Promise((resolve) => {
      if (api !== this.visit?.api) return;
      this.#waiting.push(resolve);
      api.set({ isExpired: true });
      sessionStorage.removeItem(KEY);
      // The page's own requests must not take the keyboard from somebody who is typing.
      this.set({ expiry: isUrgent ? "asking" : (this.expiry ?? "noticed") });
    });
  }

  #renewed(key) {
    this.visit.api.set({ key, isExpired: false });
    for (const resolve of this.#waiting.splice(0)) resolve();
    this.set({ expiry: null, problem: null });
  }
}

async function lookUp(key) {
  const listing = await new Api(key).get(consoleUrl("agents"));
  const office = listing.office ? await import("../office/index.js") : null;
  return { listing, office };
}
