// The middle of the page: one conversation's messages, what it waits for, and the message box.
import { go } from "../state/address.js";
import { fetchFile } from "../state/files.js";
import { Button, Empty, Loading, Problem } from "../ui/controls.js";
import { Logo } from "../ui/icons.js";
import { html, useLayoutEffect, useMemo, useRef, useState, useStore } from "../view.js";
import { Activity } from "./activity.js";
import { Composer, focusComposer } from "./composer.js";
import { Messages } from "./messages.js";
import { Notes } from "./notes.js";
import { RequestCard } from "./request-card.js";
import { useScrolling } from "./scrolling.js";

export function Chat({ conversation, account }) {
  const { api, agent, transcript, status, run, unsent } = useStore(conversation);
  useStore(conversation.draft);
  const scrolling = useScrolling(conversation);
  const fetchOwnFile = useMemo(() => (reference) => fetchFile(api, agent, reference), [conversation]);
  // The button that began a run, or ended one, may have gone, and the keyboard needs a place.
  useLayoutEffect(() => {
    if (document.activeElement === document.body && getSelection().isCollapsed) focusComposer();
  }, [run, run?.phase]);

  if (status === "missing" || status === "failed") {
    return html`<${Absent} conversation=${conversation} drafts=${account.visit.drafts} />`;
  }
  const isBlank = !transcript.messages.length && !unsent && !run;
  // Until the host takes a request, the last turn is still the one before it.
  const isLive = Boolean(run) && run.phase !== "sending";
  return html`
    <div class="chat">
      <div class="scroller" role="region" aria-label="Conversation" ref=${scrolling.ref} onScroll=${scrolling.onScroll}>
        <div class="column">
          ${status === "loading" && html`<div class="placeholder"><${Loading}>Loading the conversation…<//></div>`}
          ${
            status === "ready" &&
            isBlank &&
            html`<${Welcome} conversation=${conversation} suggestions=${account.settings.suggestions} />`
          }
          ${conversation.earlier && html`<${Earlier} conversation=${conversation} />`}
          ${
            status === "ready" &&
            html`
              <${Messages} ...${{ transcript, api, conversation, isLive }} fetchFile=${fetchOwnFile} />
              <${Notes} conversation=${conversation} />
              <${Requests} conversation=${conversation} />
            `
          }
          <${Activity} conversation=${conversation} isSignedOut=${Boolean(account.expiry)} />
        </div>
      </div>
      <${Composer} conversation=${conversation} maxBytes=${account.settings.bodyBytes} />
    </div>
  `;
}

function Absent({ conversation, drafts }) {
  const { agent, draft, status, problem } = conversation;
  if (status === "failed") {
    return html`
      <${Empty} title="The conversation did not load" hint=${problem.message}>
        <${Button} onClick=${problem.retry}>Try again<//>
      <//>
    `;
  }

  function startAnew() {
    drafts.moveToNext(agent, draft);
    go({ agent: agent.path });
  }

  const kept = draft.unsentText ? " What you were writing will go with you to a new one." : "";
  return html`
    <${Empty} title="There is no such conversation" hint="It was deleted, or it is someone else's.${kept}">
      <${Button} onClick=${startAnew}>Start a new one<//>
    <//>
  `;
}

function Welcome({ conversation, suggestions }) {
  const { agent } = conversation;
  const suggestion = (text) => html`<${Button} onClick=${() => conversation.sendContent(text)}>${text}<//>`;
  return html`
    <div class="placeholder">
      <${Logo} />
      <${Empty} title="Talk to ${agent.name}" hint=${agent.description ?? "Send a message to begin."}>
        <div class="suggestions">${suggestions.map(suggestion)}</div>
      <//>
    </div>
  `;
}

/** It loads a page when it is pressed, or when the reader scrolls up to it. */
function Earlier({ conversation }) {
  const [problem, setProblem] = useState(null);
  const element = useRef();

  async function load() {
    setProblem(null);
    await conversation.readEarlier().catch((error) => setProblem(error.message));
  }

  useLayoutEffect(() => {
    const observer = new IntersectionObserver((entries) => entries.at(-1).isIntersecting && load());
    observer.observe(element.current);
    return () => observer.disconnect();
  }, []);
  return html`
    <div class="earlier" ref=${element}>
      <${Button} onClick=${load}>Show earlier messages<//>
      <${Problem}>${problem}<//>
    </div>
  `;
}

/** The others stay on the page while one is being answered, with whatever is typed in them. */
function Requests({ conversation }) {
  const { draft, run, unanswered } = conversation;
  const card = (interrupt) => html`
    <${RequestCard}
      key=${interrupt.id}
      interrupt=${interrupt}
      disabled=${Boolean(run)}
      typed=${draft.get("answers", interrupt.id) ?? {}}
      onType=${(typed) => draft.put("answers", interrupt.id, typed)}
      onAnswer=${(status, payload) => conversation.answer(interrupt.id, status, payload)}
    />
  `;
  return html`<div class="asks">${unanswered.map(card)}</div>`;
}
