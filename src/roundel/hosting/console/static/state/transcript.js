// Messages in AG-UI's shapes, and how events change them.

export const partsOf = (content) => (Array.isArray(content) ? content : [{ type: "text", text: content ?? "" }]);
export const mediaOf = (content) => partsOf(content).filter((part) => part.type !== "text");
export const fileNamesOf = (content) => mediaOf(content).map((part) => part.metadata?.filename ?? "");

export function textOf(content) {
  const texts = partsOf(content).filter((part) => part.type === "text");
  return texts.map((part) => part.text).join("\n");
}

/** A user message's content, from its text and its media parts. */
export function contentOf(text, media) {
  if (!media.length) return text;
  return text ? [{ type: "text", text }, ...media] : media;
}

/** What the application told the thread. It begins a turn, as a user's message does, but is nobody's words. */
export const isEvent = (message) => message.role === "activity" && message.activityType === "event";
export const beginsTurn = (message) => message.role === "user" || isEvent(message);

/** The messages, as a list for each turn. */
export function turnsOf(messages) {
  const turns = [];
  for (const message of messages) {
    if (beginsTurn(message) || !turns.length) turns.push([]);
    turns.at(-1).push(message);
  }
  return turns;
}

export class Transcript {
  /** It counts every change but more words in a message, so that a view can skip the turns that are over. */
  revision = 0;

  constructor(messages = []) {
    this.replace(messages);
  }

  replace(messages) {
    this.revision++;
    this.messages = [];
    this.byId = new Map();
    this.calls = new Map();
    /** Tool messages, and the outcomes of calls that finished in a later turn, by the ids of their calls. */
    this.results = new Map();
    this.lateResults = new Map();
    for (const message of messages) this.add(message);
  }

  /** A message that is already here is left as it is. Gives the one that is here now. */
  add(message) {
    if (this.byId.has(message.id)) return this.byId.get(message.id);
    this.revision++;
    this.messages.push(message);
    this.byId.set(message.id, message);
    for (const call of message.toolCalls ?? []) this.calls.set(call.id, call);
    if (message.role === "tool") this.results.set(message.toolCallId, message);
    if (isEvent(message) && message.content.name === "call_finished") {
      this.lateResults.set(message.content.data?.callId, message.content.data);
    }
    return message;
  }

  /** The messages before this one, or null if it is not here. */
  before(id) {
    const index = this.messages.findIndex((message) => message.id === id);
    return index < 0 ? null : this.messages.slice(0, index);
  }

  /** A rejoined run repeats the steps that it has saved, so whatever starts again is emptied first. */
  apply(event) {
    const { type, messageId: id } = event;
    if (!type.endsWith("_CONTENT") && type !== "TOOL_CALL_ARGS") this.revision++;
    switch (type) {
      case "MESSAGES_SNAPSHOT":
        // A copy: later events add to these messages, and the inspector shows this event as it came.
        this.replace(structuredClone(event.messages));
        break;
      case "TEXT_MESSAGE_START":
      case "REASONING_MESSAGE_START":
        this.add({ id, role: event.role }).content = "";
        break;
      case "TEXT_MESSAGE_CONTENT":
      case "REASONING_MESSAGE_CONTENT":
        this.byId.get(id).content += event.delta;
        break;
      case "TEXT_MESSAGE_END":
        this.byId.get(id).metadata = event.metadata;
        break;
      case "TOOL_CALL_START":
        this.#call(event).function = { name: event.toolCallName, arguments: "" };
        break;
      case "TOOL_CALL_ARGS":
        this.calls.get(event.toolCallId).function.arguments += event.delta;
        break;
      case "TOOL_CALL_RESULT": {
        const { toolCallId, content, metadata } = event;
        this.add({ id, role: "tool", toolCallId, content, metadata, error: metadata?.error });
        break;
      }
      case "ACTIVITY_SNAPSHOT":
        if (event.activityType === "event") {
          this.add({ id, role: "activity", activityType: "event", content: event.content });
        }
    }
  }

  #call({ toolCallId: id, parentMessageId }) {
    if (!this.calls.has(id)) {
      const message = this.add({ id: parentMessageId, role: "assistant" });
      this.calls.set(id, { id });
      message.toolCalls = [...(message.toolCalls ?? []), this.calls.get(id)];
    }
    return this.calls.get(id);
  }
}
