// One caller's page: the sidebar, and beside it whatever the address names.
import { Chat } from "../chat/chat.js";
import { Title } from "../chat/title.js";
import { address, go } from "../state/address.js";
import { Conversation } from "../state/conversation.js";
import { ThreadList } from "../state/thread-list.js";
import { IconButton } from "../ui/controls.js";
import { html, useEvent, useLayoutEffect, useMemo, useRef, useStore } from "../view.js";
import { Inspector } from "./inspector.js";
import { MEMORIES } from "./memories.js";
import { usePanels } from "./panels.js";
import { Sidebar } from "./sidebar.js";
import { Expiry } from "./sign-in.js";

export function Workspace({ account }) {
  const { visit } = account;
  const { api, listing, office } = visit;
  const { params } = useStore(address);
  const screens = office?.screens(listing) ?? [];
  const agent = useAgent(listing.agents, params);
  const screen = screenAt(params, screens, listing);
  const list = useThreadList(api, agent);
  const conversation = useConversation(visit, list, screen ? null : agent, params.get("thread"));
  const panels = usePanels({ inspectsAtFirst: Boolean(office?.mayReadTraces(listing)) });
  const { sidebar, inspector } = panels;
  const isInspecting = Boolean(conversation) && inspector.isOpen;
  useLayoutEffect(() => void panels.uncover(), [params]);
  // The demo's switch was on the last caller's page, and the keyboard needs a place on this one.
  useLayoutEffect(() => {
    if (!account.hasSwitched || document.activeElement !== document.body) return;
    const chosen = sidebar.element.current.querySelector(".tenants [aria-pressed=true]");
    (sidebar.isOpen ? chosen : sidebar.button.current).focus();
  }, []);

  return html`
    <div class="workspace">
      <${Sidebar} ...${{ account, agent, list, screens, screen, panels }} threadId=${conversation?.id} />
      <main inert=${Boolean(panels.covering)}>
        <header>
          <${IconButton}
            icon="menu"
            label="Menu"
            kind="menu"
            buttonRef=${sidebar.button}
            aria-expanded=${sidebar.isOpen}
            onClick=${() => sidebar.setOpen(true)}
          />
          ${screen && html`<h1>${screen.label}</h1>`}
          ${
            conversation &&
            html`
              <${Title} key=${conversation} conversation=${conversation} list=${list} />
              <span class="badge place">${[listing.caller.tenant, agent.name].filter(Boolean).join(" · ")}</span>
              <${IconButton}
                icon="inspector"
                label="Inspector"
                buttonRef=${inspector.button}
                aria-expanded=${inspector.isOpen}
                onClick=${() => inspector.setOpen(!inspector.isOpen)}
              />
            `
          }
        </header>
        <${Expiry} account=${account} />
        ${
          screen &&
          html`
            <div class="screen" key=${screen.id}>
              <${screen.View} api=${api} listing=${listing} address=${params} />
            </div>
          `
        }
        ${conversation && html`<${Chat} key=${conversation} conversation=${conversation} account=${account} />`}
      </main>
      ${isInspecting && html`<${Inspector} visit=${visit} conversation=${conversation} panel=${inspector} />`}
      ${panels.covering && html`<div class="scrim" onClick=${panels.uncover} />`}
    </div>
  `;
}

/** Nothing stands for the chat. */
function screenAt(params, screens, listing) {
  if (params.has("memory") && listing.memory) return MEMORIES;
  const named = screens.find(({ id }) => id === params.get("office"));
  return named ?? (listing.agents.length ? undefined : screens[0]);
}

/** The one in the address, or else the last that was. */
function useAgent(agents, params) {
  const last = useRef(agents[0]);
  last.current = agents.find(({ path }) => path === params.get("agent")) ?? last.current;
  return last.current;
}

function useThreadList(api, agent) {
  const list = useMemo(() => agent && new ThreadList(api, agent), [api, agent]);
  useLayoutEffect(() => void list?.reload(), [list]);
  useEvent(document, "visibilitychange", () => document.hidden || list?.reload());
  return list;
}

/** With no `threadId` it is a new one. That has its id from the start, so it stays the same when it is first sent. */
function useConversation({ api, drafts }, list, agent, threadId) {
  const id = agent && (threadId || drafts.nextId(agent));

  function onSend() {
    if (id !== drafts.nextId(agent)) return;
    drafts.useUpNextId(agent);
    go({ agent: agent.path, thread: id }, { replace: true });
  }

  const conversation = useMemo(() => {
    if (!agent) return null;
    const draft = drafts.of(agent, id);
    return new Conversation(api, agent, id, {
      draft,
      isStored: Boolean(threadId),
      onSend,
      onSaved: () => list.reload(),
    });
  }, [api, agent, id]);
  useLayoutEffect(() => {
    conversation?.open();
    return () => conversation?.leave();
  }, [conversation]);
  return conversation;
}
