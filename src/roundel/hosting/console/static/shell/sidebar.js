// The sidebar: who is signed in, the staff's screens, the agent and its conversations.
import { go, linkTo } from "../state/address.js";
import { Button, IconButton } from "../ui/controls.js";
import { Icon, Logo } from "../ui/icons.js";
import { html } from "../view.js";
import { AgentPicker } from "./agent-picker.js";
import { MEMORIES } from "./memories.js";
import { switchTheme } from "./theme.js";
import { Threads } from "./threads.js";

export function Sidebar({ account, agent, list, screens, screen, threadId, panels }) {
  const { api, listing, drafts } = account.visit;
  const { sidebar, inspector } = panels;
  const screenLink = ({ id, label, icon, Count }) => html`
    <a key=${id} href=${linkTo({ office: id })} aria-current=${id === screen?.id && "page"}>
      <${Icon} path=${icon} />
      <span>${label}</span>
      ${Count && html`<${Count} api=${api} listing=${listing} />`}
    </a>
  `;
  return html`
    <div class="sidebar" ref=${sidebar.element} hidden=${!sidebar.isOpen} inert=${inspector.isCovering}>
      <div class="brand">
        <${Logo} />
        Roundel
      </div>
      ${account.settings.demoKeys.length > 0 && html`<${DemoSwitch} account=${account} />`}
      ${screens.length > 0 && html`<nav class="places" aria-label="Back office">${screens.map(screenLink)}</nav>`}
      ${listing.agents.length > 1 && html`<${AgentPicker} agents=${listing.agents} current=${agent} />`}
      ${
        agent &&
        html`
          <${Button} onClick=${() => go({ agent: agent.path })}>
            <${Icon} name="plus" />
            New conversation
          <//>
          <${Threads} key=${agent.path} list=${list} drafts=${drafts} currentId=${threadId} />
        `
      }
      <div class="sidebar-foot">
        ${
          listing.memory &&
          html`
            <div class="places">
              <a href=${linkTo({ memory: "all" })} aria-current=${screen === MEMORIES && "page"}>
                <${Icon} name="memory" />
                <span>${MEMORIES.label}</span>
              </a>
            </div>
          `
        }
        <${Caller} account=${account} />
      </div>
    </div>
  `;
}

function DemoSwitch({ account }) {
  const current = account.visit.api.key;
  const segment = ([label, key]) => html`
    <button type="button" aria-pressed=${key === current} onClick=${() => key === current || account.switchTo(key)}>
      ${label}
    </button>
  `;
  return html`
    <fieldset class="tenants">
      <legend>Signed in as</legend>
      <div class="segments">${account.settings.demoKeys.map(segment)}</div>
    </fieldset>
  `;
}

function Caller({ account }) {
  const { api, listing } = account.visit;
  const name = String(listing.caller.user);
  const maySignOut = api.key && !account.settings.demoKeys.length;
  return html`
    <div class="account">
      <span class="avatar" aria-hidden="true">${[...name][0]}</span>
      <span class="who">
        <strong title=${name}>${name}</strong>
        <span class="hint">${listing.caller.tenant}</span>
      </span>
      <${IconButton} icon="theme" label="Switch between light and dark" onClick=${switchTheme} />
      ${maySignOut && html`<${IconButton} icon="leave" label="Sign out" onClick=${() => account.signOut()} />`}
    </div>
  `;
}
