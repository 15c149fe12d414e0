// Starts the page: finds out who the caller is, and shows their workspace or what stands in its way.
import { accountBar, applyTheme, signInForm, tenantSwitch } from "./account.js";
import { Api, consoleUrl } from "./api.js";
import { button, empty, fill, loading } from "./dom.js";
import { showWorkspace } from "./workspace.js";

const root = document.getElementById("app");
// Two hosts can share an origin, and neither may be sent the other's key.
const KEY = `roundel.key ${location.pathname}`;
let [settings, shown] = [null, new AbortController()];

function clear() {
  shown.abort();
  shown = new AbortController();
  document.title = "Roundel";
  return shown.signal;
}

async function start() {
  const signal = clear();
  let key = sessionStorage.getItem(KEY);
  try {
    settings ??= await new Api().get(consoleUrl("settings"));
    key ??= settings.demoKeys[0]?.[1];
    if (!key && settings.needsKey) return askForKey();
    const api = new Api(key);
    const listing = await api.get(consoleUrl("agents"));
    if (!signal.aborted) enter(api, key, listing, signal);
  } catch (error) {
    if (signal.aborted) return;
    if (error.status === 401) return askForKey(key && "That key or token was not accepted.");
    const [title, hint] =
      error.status === 403
        ? ["No access", "You may not use this console."]
        : ["The console did not load", error.message];
    fill(root, empty(title, hint, button("Try again", start), key && button("Sign out", () => switchTo(null))));
  }
}

function enter(api, key, { caller, agents }, signal) {
  const { demoKeys } = settings;
  const tenants = demoKeys.length > 0 && tenantSwitch(demoKeys, key, switchTo);
  const signOut = key && !tenants && (() => switchTo(null));
  api.onUnauthorized = () => signal.aborted || askForKey("Your key or token is no longer accepted. Sign in to go on.");
  if (agents.length) {
    showWorkspace(root, { api, agents, caller, settings, tenants, account: accountBar(caller, signOut), signal });
  } else {
    const hint = "The console lists the agents that are mapped with map_agui and that you may use.";
    fill(root, empty("No agents to talk to", hint, tenants, signOut && button("Sign out", signOut)));
  }
}

/** The address and the drafts stay, so that someone whose token expired goes on where they were. */
function askForKey(problem) {
  clear();
  sessionStorage.removeItem(KEY);
  const onKey = (key) => {
    sessionStorage.setItem(KEY, key);
    start();
  };
  fill(root, signInForm(problem, onKey)).querySelector("input").focus();
}

/** Become another caller, or nobody. Nothing of the last one's stays. */
function switchTo(key) {
  for (const name of Object.keys(sessionStorage)) {
    if (name === KEY || name.startsWith("roundel.draft ")) sessionStorage.removeItem(name);
  }
  if (key) sessionStorage.setItem(KEY, key);
  history.replaceState(null, "", location.pathname);
  fill(root, loading("Loading…"));
  start();
}

applyTheme();
start();
