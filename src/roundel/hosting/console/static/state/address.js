// The address's fragment says what is open, so reloads, links and Back all work. It holds only ids.
import { Store } from "./store.js";

const read = () => new URLSearchParams(location.hash.slice(1));

/** Its `params` are the fragment's. */
export const address = Object.assign(new Store(), { params: read() });
addEventListener("popstate", () => address.set({ params: read() }));

/** Fields without a value are left out. */
export function linkTo(fields) {
  const given = Object.entries(fields).filter(([, value]) => value);
  return `#${new URLSearchParams(given)}`;
}

/** With `replace`, Back does not return to where the page is now. */
export function go(fields, { replace = false } = {}) {
  if (replace) history.replaceState(null, "", linkTo(fields));
  else history.pushState(null, "", linkTo(fields));
  address.set({ params: read() });
}
