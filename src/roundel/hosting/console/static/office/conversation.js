// One of the tenant's conversations: its messages as they come, its runs, and the way to answer in the agent's place.
import { Messages } from "../chat/messages.js";
import { REFERENCE } from "../state/files.js";
import { Button, Problem } from "../ui/controls.js";
import { html, useEffect, useEvent, useLayoutEffect, useMemo, useRef, useState, useStore } from "../view.js";
import { WRITE_THREADS } from "./admin.js";
import { Choice, OpenHeader, Pending, Whose } from "./parts.js";
import { useAction } from "./reading.js";
import { TakeOver } from "./take-over.js";
import { ThreadRuns } from "./trace.js";
import { WatchedThread } from "./watched-thread.js";

const VIEWS = { messages: "Messages", runs: "Traces" };
const NEAR_THE_END = 60;

/** `children` are pinned above it. `marked` is a message's id. `onChange` is told of a take-over or a hand-back. */
export function Conversation({ admin, threadKey, back, marked, onChange, children }) {
  const watched = useWatched(admin, threadKey);
  const [view, setView] = useState("messages");
  const { thread } = watched;
  const whose = thread && html`<${Whose} admin=${admin} owner=${thread.owner} agent=${thread.agent} />`;
  const body = () => {
    if (!thread) return html`<${Pending} error=${watched.error} />`;
    if (view === "messages") return html`<${LiveMessages} admin=${admin} watched=${watched} marked=${marked} />`;
    return html`
      <div class="open-body"><${ThreadRuns} admin=${admin} thread=${thread} version=${watched.liveRunId} /></div>
    `;
  };
  return html`
    <${OpenHeader} title=${thread?.title || "Conversation"} about=${whose} back=${back}>
      ${thread && html`<${Connection} api=${admin.api} watched=${watched} />`}
      ${thread && html`<${Choice} label="View" options=${VIEWS} value=${view} onChange=${setView} />`}
    <//>
    ${children}${body()}
    ${
      thread &&
      admin.may(WRITE_THREADS) &&
      html`<${TakeOver} admin=${admin} watched=${watched} onChange=${onChange} />`
    }
  `;
}

/** A hidden tab lets go of its stream, since a browser opens only six connections to a host. */
function useWatched(admin, key) {
  const watched = useMemo(() => new WatchedThread(admin, key), [admin, key]);
  const [isHidden, setHidden] = useState(document.hidden);
  useEvent(document, "visibilitychange", () => setHidden(document.hidden));
  useEffect(() => {
    const watching = new AbortController();
    if (!isHidden) watched.watch(watching.signal);
    return () => watching.abort();
  }, [watched, isHidden]);
  return useStore(watched);
}

function Connection({ api, watched }) {
  const { error } = watched;
  if (useStore(api).isExpired) return html`<span class="badge warn" role="status">Signed out</span>`;
  return html`
    <span class="badge ${error ? "warn" : "good"}" role="status" title=${error?.message}>
      ${error ? "Reconnecting…" : "Live"}
    </span>
  `;
}

function LiveMessages({ admin, watched, marked }) {
  const { thread, transcript, liveRunId } = watched;
  const scroller = useScroll(transcript, marked);
  const action = useAction();
  // Only the reference's end is used, so the caller's key goes to this thread's own path whatever the rest says.
  const fetchFile = useMemo(() => (reference) => admin.blob(watched.path + REFERENCE.exec(reference)[0]), [watched]);
  const showEarlier = () => action.run(() => watched.readEarlier());
  const lacksMarked = marked && !transcript.messages.some((message) => message.id === marked);
  return html`
    <div class="open-body" ref=${scroller} role="region" aria-label="Messages" tabindex="0">
      <div class="open-column">
        ${watched.earlier && html`
          <div class="more">
            <${Button} aria-disabled=${action.isBusy} onClick=${showEarlier}>Show earlier messages<//>
          </div>
        `}
        <${Problem}>${action.problem}<//>
        <${Messages}
          transcript=${transcript}
          api=${admin.api}
          isLive=${Boolean(liveRunId)}
          isPaused=${!liveRunId && thread.interrupts.length > 0}
          userName=${thread.owner.user}
          fetchFile=${fetchFile}
        />
        ${!liveRunId && thread.lastRun?.status === "failed" && html`<${Failure} run=${thread.lastRun} />`}
        ${thread.interrupts.map(
          (interrupt) => html`<p class="hint">Waits for the user's answer: <bdi>${interrupt.message}</bdi></p>`,
        )}
        ${
          thread.takenOver &&
          !admin.may(WRITE_THREADS) &&
          html`<p class="hint"><bdi>${thread.takenOver.name}</bdi> has taken this conversation over.</p>`
        }
        ${
          lacksMarked &&
          html`<p class="hint">The rated answer is ${watched.earlier && "further back, or "}on another branch.</p>`
        }
      </div>
    </div>
  `;
}

function Failure({ run }) {
  if (run.code === "step_refused") {
    return html`<p class="hint">The workflow stopped here, since that was declined or not answered in time.</p>`;
  }
  return html`<${Problem}>The last run failed. ${run.message}<//>`;
}

/** Shows the `marked` message, or else stays at the end until the reader scrolls away. Earlier pages move nothing. */
function useScroll(transcript, marked) {
  const scroller = useRef();
  const place = useRef({ fromEnd: 0, first: null, marked: null }).current;
  useLayoutEffect(() => {
    const element = scroller.current;
    element.onscroll = () => {
      place.fromEnd = element.scrollHeight - element.scrollTop - element.clientHeight;
    };
    const resizes = new ResizeObserver(() => {
      if (place.fromEnd < NEAR_THE_END) element.scrollTop = element.scrollHeight;
    });
    resizes.observe(element);
    resizes.observe(element.firstElementChild);
    return () => resizes.disconnect();
  }, []);
  useLayoutEffect(() => {
    const element = scroller.current;
    const first = transcript.messages[0]?.id;
    if (first !== place.first) element.scrollTop = element.scrollHeight - element.clientHeight - place.fromEnd;
    place.first = first;
    const message = marked && element.querySelector(`[data-id="${CSS.escape(marked)}"]`);
    if (message && message !== place.marked) {
      message.toggleAttribute("data-marked", true);
      message.scrollIntoView({ block: "center" });
      element.onscroll();
    }
    place.marked = message;
  });
  return scroller;
}
