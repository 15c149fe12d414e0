// The middle of the page: one conversation's messages, what it waits for, and the composer.
import { composer } from "./composer.js";
import { arrange, button, empty, fill, h, keyed, loading, logo, onChange } from "./dom.js";
import { icon } from "./icons.js";
import { interruptCard } from "./interrupts.js";
import { messageList } from "./messages.js";
import { isEvent } from "./transcript.js";

export function chatView(conversation, { markdown, settings, caller, startNew }) {
  const list = messageList({ conversation, markdown });
  const input = composer(conversation, { settings, caller });
  const [placeholder, asks, notes] = [h("div.placeholder"), h("div.asks"), h("div.notes")];
  const activity = h("div.activity", { role: "status" });
  const column = h("div.column", {}, placeholder, list.element, asks, notes, activity);
  const scroller = h("div.scroller", { role: "region", "aria-label": "Conversation" }, column);
  const element = h("div.chat", {}, scroller, input.element);
  const cards = keyed();

  // The view follows the answer until the reader scrolls up, and again once they are back at the end.
  let [following, top] = [true, 0];
  scroller.onscroll = () => {
    const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 24;
    following = atEnd || (following && scroller.scrollTop >= top);
    top = scroller.scrollTop;
  };
  const resizes = new ResizeObserver(() => following && scroller.scrollTo(0, scroller.scrollHeight));
  for (const each of [column, scroller]) resizes.observe(each);

  function welcome() {
    const { name, description } = conversation.agent;
    const suggestions = settings.suggestions.map((text) => button(text, () => conversation.send(text)));
    const view = empty(
      `Talk to ${name}`,
      description ?? "Send a message to begin.",
      h("div.suggestions", {}, suggestions),
    );
    view.prepend(logo());
    return view;
  }

  const PLACEHOLDERS = {
    ready: welcome,
    loading: () => loading("Loading the conversation…"),
    missing: () =>
      empty(
        "There is no such conversation",
        "It was deleted, or it is someone else's.",
        button("Start a new one", startNew),
      ),
    failed: () =>
      empty("The conversation did not load", conversation.error.message, button("Try again", conversation.error.retry)),
  };
  const drawPlaceholder = onChange((status) => fill(placeholder, status && PLACEHOLDERS[status]()));

  const drawNotes = onChange((error, unfinished, ...notices) => {
    const retry = error?.retry && button(error.label ?? "Try again", error.retry);
    const alert = error && h("div.error", { role: "alert" }, icon("alert"), h("span", {}, error.message), retry);
    const goOn =
      unfinished &&
      h(
        "p.hint.unfinished",
        {},
        "This turn has no answer.",
        button("Go on", () => conversation.goOn()),
      );
    fill(
      notes,
      notices.map((text) => h("p.hint", {}, text)),
      alert,
      !retry && goOn,
    );
  });

  const drawActivity = onChange((text, busy) =>
    fill(activity, busy && h("span.pulse"), h(busy ? "span" : "span.unseen", {}, text)),
  );

  const onRun = onChange((run) => {
    following ||= Boolean(run);
    // The button that began the run has gone, and the keyboard needs a place.
    if (run && document.activeElement === document.body) input.focus();
  });

  function update() {
    const { transcript, status, run, interrupts, error, notices, traces } = conversation;
    drawPlaceholder((status !== "ready" || !(transcript.messages.length || run)) && status, error);
    list.update(transcript);
    list.element.hidden = status !== "ready";
    const card = (each) => () => interruptCard(each, (...answer) => conversation.answer(each.id, ...answer));
    arrange(asks, cards((run ? [] : interrupts).map((each) => [each.id, card(each)])));
    const last = transcript.messages.at(-1);
    const awaitsAnswer = Boolean(last) && (["user", "tool"].includes(last.role) || isEvent(last));
    const unfinished = !run && !interrupts.length && awaitsAnswer;
    drawNotes(error, unfinished, ...notices);
    notes.hidden = status !== "ready";
    const idle = interrupts.length ? "The agent waits for your answer." : traces.length ? "The run has ended." : "";
    drawActivity(
      !run ? idle : run.reconnecting ? "Reconnecting…" : run.stopping ? "Stopping…" : "Working…",
      Boolean(run),
    );
    input.update();
    onRun(run, run?.accepted);
  }
  return { element, update, focus: input.focus };
}
