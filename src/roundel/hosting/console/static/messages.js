// The views of messages. Each has an `element`, and an `update` that costs little when nothing has changed.
import { arrange, button, fill, h, keyed, onChange } from "./dom.js";
import { icon, iconButton } from "./icons.js";
import { mediaView } from "./media.js";
import { sourcesView } from "./sources.js";
import { toolCard } from "./tool-card.js";
import { isEvent, mediaOf, textOf } from "./transcript.js";

/** Draws a transcript: the thread's, or a subagent's. `context` has the `conversation` and the `markdown`. */
export function messageList(context) {
  const element = h("div.messages");
  const views = keyed();
  const update = (transcript) => {
    const shown = transcript.messages.filter(isShown);
    const drawn = views(shown.map(({ id, role }) => [id, () => VIEWS[role](context)]));
    let question = null;
    shown.forEach((message, index) => {
      const next = shown[index + 1];
      if (message.role === "user") question = message;
      // Regenerating sends the question again, and an event must never go back as the user's words.
      if (isEvent(message)) question = null;
      const endsTurn = !next || next.role === "user" || isEvent(next);
      drawn[index].update(message, { transcript, question, last: !next, endsTurn });
    });
    arrange(
      element,
      drawn.map((view) => view.element),
    );
  };
  return { element, update };
}

const VIEWS = { user: userView, assistant: assistantView, reasoning: reasoningView, activity: eventView };
const isShown = (message) => (message.role === "activity" ? isEvent(message) : message.role in VIEWS);

function userView({ conversation }) {
  const element = h("article.message.user", { "aria-label": "You" });
  const edit = iconButton("edit", "Edit", () => showEditor(textOf(message.content)));
  let message;
  let editing = false;

  function showMessage() {
    editing = false;
    const [text, media] = [textOf(message.content), mediaOf(message.content)];
    const views = media.map((part) => mediaView(part, conversation));
    const files = views.length > 0 && h("div.files", {}, views);
    fill(element, files, h("div.row", {}, h("div.actions", {}, edit), text && h("div.bubble", { dir: "auto" }, text)));
  }

  function showEditor(value) {
    editing = true;
    const media = mediaOf(message.content);
    const field = h("textarea", { value, rows: 3, required: !media.length, "aria-label": "Edit your message" });
    const close = () => {
      showMessage();
      edit.focus();
    };
    const onsubmit = async (event) => {
      event.preventDefault();
      if (await conversation.redo(message.id, contentOf(field.value, media))) close();
    };
    const buttons = h("div.buttons", {}, button("Cancel", close), h("button.button.primary", {}, "Save and send"));
    const form = h("form.editor", { onsubmit }, field, buttons);
    field.onkeydown = (event) => (event.key === "Escape" ? close() : submitOnEnter(event));
    fill(element, form);
    field.focus();
  }

  const draw = onChange(() => editing || showMessage());
  const update = (given) => {
    message = given;
    edit.disabled = Boolean(conversation.run);
    draw(textOf(message.content), mediaOf(message.content).length);
  };
  return { element, update };
}

function assistantView(context) {
  const { conversation } = context;
  const [text, calls, footer] = [context.markdown.view(), h("div.calls"), h("div.actions")];
  const sources = sourcesView();
  const parts = [text.element, sources.element, calls, footer];
  const element = h("article.message.assistant", { "aria-label": "Agent" }, parts);
  const cards = keyed();

  const drawFooter = onChange((settled, question, hasText, cutShort) => {
    const copy = iconButton("copy", "Copy", async () => {
      await navigator.clipboard.writeText(text.text);
      fill(copy, icon("check"));
      setTimeout(() => fill(copy, icon("copy")), 1500);
    });
    const again = () => conversation.redo(question.id, question.content);
    const regenerate = question && iconButton("reload", "Regenerate", again);
    const actions = settled && [hasText && navigator.clipboard && copy, regenerate];
    fill(footer, cutShort && h("span.badge", {}, cutShort === "cancelled" ? "Stopped" : "Cut short"), actions);
  });

  const update = (message, { transcript, question, last, endsTurn }) => {
    text.show(message.content ?? "");
    text.element.hidden = !message.content;
    sources.update(message.metadata?.citations);
    const made = message.toolCalls ?? [];
    const drawn = cards(made.map(({ id }) => [id, () => toolCard(conversation, () => messageList(context))]));
    drawn.forEach((card, index) => card.update(made[index], transcript.results.get(made[index].id)));
    arrange(
      calls,
      drawn.map((card) => card.element),
    );
    const settled = endsTurn && !(last && (conversation.run || conversation.interrupts.length));
    drawFooter(settled, question, Boolean(message.content), message.metadata?.cutShort);
    footer.inert = Boolean(conversation.run);
  };
  return { element, update };
}

function reasoningView({ conversation }) {
  const [label, text] = [h("span"), h("div.thoughts", { dir: "auto" })];
  const element = h("details.reasoning", {}, h("summary", {}, icon("chevron"), label), text);
  const drawText = onChange((content) => fill(text, content));
  const drawState = onChange((live) => {
    fill(label, live ? "Thinking…" : "Reasoning");
    element.open = live;
  });
  const update = (message, { last }) => {
    drawText(message.content);
    drawState(last && Boolean(conversation.run));
  };
  return { element, update };
}

function eventView() {
  const [name, data] = [h("code"), h("pre.thoughts")];
  const element = h("details.thread-event", {}, h("summary", {}, icon("chevron"), "Event", name), data);
  const draw = onChange((content) => {
    fill(name, content.name);
    fill(data, JSON.stringify(content.data ?? null, null, 2));
  });
  return { element, update: (message) => draw(message.content) };
}

/** A user message's content, from its text and its media parts. */
export function contentOf(text, media) {
  return media.length ? [...(text.trim() ? [{ type: "text", text }] : []), ...media] : text;
}

/** Enter sends. With Shift, or while an input method is composing, it does what it always does. */
export function submitOnEnter(event) {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  event.target.form.requestSubmit();
}
