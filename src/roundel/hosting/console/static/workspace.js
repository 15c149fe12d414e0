// One caller's page. The address's fragment names the agent and the thread, so reloads, links and Back all work.
import { chatView } from "./chat.js";
import { Conversation } from "./conversation.js";
import { fill, h, logo } from "./dom.js";
import { icon } from "./icons.js";
import { inspector as makeInspector } from "./inspector.js";
import { Markdown } from "./markdown.js";
import { panels as makePanels } from "./panels.js";
import { threadList, titleOf } from "./threads.js";

const addressOf = (agent, thread) => `#${new URLSearchParams({ agent: agent.path, ...(thread && { thread }) })}`;

/** Draws into `root` until `signal` aborts. `tenants` and `account` are parts of the sidebar. */
export function showWorkspace(root, { api, agents, caller, settings, tenants, account, signal }) {
  const markdown = new Markdown(api);
  const label = ({ name, path }) =>
    agents.filter((each) => each.name === name).length > 1 ? `${name} (${path})` : name;
  const options = agents.map((agent) => h("option", {}, label(agent)));
  const picker = h("select", { onchange: () => go(agents[picker.selectedIndex]) }, options);
  const startNew = () => go(conversation.agent);
  const [listSlot, chatSlot, title, subtitle] = [h("div.slot"), h("div.slot"), h("h1"), h("span.badge")];
  const sidebar = h(
    "div.sidebar",
    {},
    h("div.brand", {}, logo(), "Roundel"),
    tenants,
    h("label", {}, "Agent", picker),
    h("button.button", { type: "button", onclick: startNew }, icon("plus"), "New conversation"),
    listSlot,
    account,
  );
  const main = h("main");
  const inspector = makeInspector(() => panels.closeInspector());
  const panels = makePanels({ sidebar, main, inspector, onToggle: draw, signal });
  let conversation, chat, threads, frame, clock;

  function draw() {
    frame = null;
    if (signal.aborted) return;
    chat.update();
    if (!inspector.element.hidden) inspector.update(conversation);
    clearTimeout(clock); // a live run's time goes on between events
    if (conversation.run) clock = setTimeout(drawSoon, 250);
    const listed = threads.find(conversation.id);
    const text = listed ? titleOf(listed) : conversation.stored ? "Conversation" : "New conversation";
    if (title.textContent !== text) [title.textContent, document.title] = [text, `${text} · Roundel`];
  }

  function drawSoon() {
    frame ??= requestAnimationFrame(draw);
  }

  function go(agent) {
    history.pushState(null, "", addressOf(agent));
    open();
  }

  function open() {
    const address = new URLSearchParams(location.hash.slice(1));
    const agent = agents.find(({ path }) => path === address.get("agent")) ?? agents[0];
    if (agent !== conversation?.agent) showAgent(agent);
    conversation?.leave();
    const opened = (conversation = new Conversation(api, agent, address.get("thread") || null));
    opened.addEventListener("change", drawSoon);
    opened.addEventListener("saved", () => {
      if (signal.aborted) return;
      if (opened === conversation) history.replaceState(null, "", addressOf(agent, opened.id));
      threads.reload();
    });
    // The host names a thread when it first saves it, which is after it has taken the request.
    let named = opened.stored;
    opened.addEventListener("change", () => {
      if (named || !(opened.run?.trace.events.length > 1)) return;
      named = true;
      if (!threads.find(opened.id)?.title) threads.reload();
    });
    chat = chatView(opened, { markdown, settings, caller, startNew });
    fill(chatSlot, chat.element);
    threads.select(opened.id);
    if (opened.stored) opened.load();
    panels.uncover();
    draw();
    chat.focus();
  }

  function showAgent(agent) {
    const onDeleted = (id) => id === conversation.id && startNew();
    threads = threadList(api, agent, { linkTo: (id) => addressOf(agent, id), onLoaded: drawSoon, onDeleted });
    fill(listSlot, threads.element);
    fill(subtitle, [caller.tenant, agent.name].filter(Boolean).join(" · "));
    picker.selectedIndex = agents.indexOf(agent);
  }

  fill(main, h("header", {}, panels.menuButton, title, subtitle, panels.inspectorButton), chatSlot);
  fill(root, h("div.workspace", {}, sidebar, main, inspector.element, panels.scrim));
  addEventListener("popstate", open, { signal });
  signal.addEventListener("abort", () => conversation.leave());
  open();
}
