// The admin API, as one member of staff reaches it.
import { Drafts } from "../state/drafts.js";
import { Store } from "../state/store.js";
import { Pages } from "./reading.js";

export const READ_THREADS = "roundel:threads:read";
export const WRITE_THREADS = "roundel:threads:write";
export const READ_USAGE = "roundel:usage:read";
export const WRITE_KNOWLEDGE = "roundel:knowledge:write";
export const ALL_TENANTS = "roundel:all-tenants";

class Admin extends Store {
  #office;
  #drafts;

  constructor(api, { office, caller }) {
    super();
    this.api = api;
    this.caller = office.caller;
    this.#office = office;
    this.#drafts = new Drafts(caller);
    /** What waits, which the inbox lists and its link counts. */
    this.waiting = this.inbox("open");
  }

  /** The one that a caller who reaches them all has chosen. It outlasts a reload, as uploads go to it. */
  get tenant() {
    const chosen = this.draft("tenant").text;
    return chosen && this.may(ALL_TENANTS) ? chosen : undefined;
  }

  set tenant(name) {
    this.draft("tenant").set({ text: name });
  }

  may(scope) {
    return this.#office.scopes.includes(scope);
  }

  /** Unsent text, which outlives a reload and goes with the chat's drafts when the caller signs out. */
  draft(name) {
    return this.#drafts.of({ path: "office" }, name);
  }

  isMe({ tenant, user }) {
    return tenant === this.caller.tenant && user === this.caller.user;
  }

  /** The tenant is named only to those who reach several. */
  nameOf({ tenant, user }) {
    return tenant && this.may(ALL_TENANTS) ? `${user} (${tenant})` : user;
  }

  /** `requests` for a person is null for a caller who may not take over. */
  inbox(status) {
    const requests = this.may(WRITE_THREADS) ? new Pages(this, "/requests", { status }) : null;
    return { approvals: new Pages(this, "/approvals", { status }), requests };
  }

  /** A parameter that is null or undefined is left out. An empty `tenant` means callers who have none. */
  url(path, query = {}) {
    const given = Object.entries(query).filter(([, value]) => value !== null && value !== undefined);
    return `${this.#office.url.replace(/\/$/, "")}${path}?${new URLSearchParams(given)}`;
  }

  get(path, query, signal) {
    return this.api.get(this.url(path, query), { signal });
  }

  post(path, body = {}, query = {}) {
    return this.api.request("POST", this.url(path, query), { body });
  }

  delete(path, query) {
    return this.api.request("DELETE", this.url(path, query));
  }

  async blob(path, query) {
    const response = await this.api.request("GET", this.url(path, query));
    return response.blob();
  }
}

const admins = new WeakMap();

/** One for each listing, so nothing of one caller's is left for the next. */
export function adminOf(api, listing) {
  if (!admins.has(listing)) admins.set(listing, new Admin(api, listing));
  return admins.get(listing);
}

/** A template tag that makes each value one segment of a path. */
export function path(literals, ...values) {
  const joined = String.raw({ raw: literals }, ...values.map(encodeURIComponent));
  // A browser resolves the segments "." and "..", also when they are encoded. The host decodes the slash.
  return joined.replace(/\/(?=\.\.?(\/|$))/g, "%2F");
}
