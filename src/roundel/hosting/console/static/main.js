// Starts the page: finds out who the caller is, and shows their workspace or what stands in its way.
import { SignIn } from "./shell/sign-in.js";
import { applyTheme } from "./shell/theme.js";
import { Workspace } from "./shell/workspace.js";
import { Account } from "./state/account.js";
import { Button, Empty, Loading } from "./ui/controls.js";
import { html, render, useStore } from "./view.js";

function Console({ account }) {
  const { status, visit, problem } = useStore(account);
  if (status === "loading") return html`<${Loading}>Loading the console…<//>`;
  if (status === "signed out") return html`<${SignIn} account=${account} />`;
  const isStaff = visit?.office?.screens(visit.listing).length > 0;
  // Keyed, so that nothing of one caller's page is left for the next.
  if (isStaff || visit?.listing.agents.length) return html`<${Workspace} key=${visit.id} account=${account} />`;
  const [title, hint] = {
    "signed in": [
      "No agents to talk to",
      "The console lists the agents that are mapped with map_agui and that you may use.",
    ],
    forbidden: ["No access", "You may not use this console."],
    failed: ["The console did not load", problem],
  }[status];
  return html`
    <${Empty} title=${title} hint=${hint}>
      <${Button} onClick=${() => account.start()}>Try again<//>
      ${account.key && html`<${Button} onClick=${() => account.signOut()}>Sign out<//>`}
    <//>
  `;
}

const account = new Account();
const root = document.getElementById("app");
applyTheme();
root.replaceChildren();
render(html`<${Console} account=${account} />`, root);
account.start();
