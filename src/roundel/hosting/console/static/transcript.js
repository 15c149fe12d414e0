// Messages in AG-UI's shapes, and how events change them.

export const partsOf = (content) => (Array.isArray(content) ? content : [{ type: "text", text: content ?? "" }]);
export const mediaOf = (content) => partsOf(content).filter((part) => part.type !== "text");
export const textOf = (content) =>
  typeof content === "string"
    ? content
    : partsOf(content)
        .flatMap((part) => part.text ?? [])
        .join("\n");

/** What the application told the thread. It begins a turn, as a user's message does, but is nobody's words. */
export const isEvent = (message) => message.role === "activity" && message.activityType === "event";

export class Transcript {
  constructor(messages = []) {
    this.replace(messages);
  }

  replace(messages) {
    this.messages = messages;
    this.byId = new Map(messages.map((message) => [message.id, message]));
    this.calls = new Map(messages.flatMap((message) => message.toolCalls ?? []).map((call) => [call.id, call]));
    this.results = new Map(messages.filter(({ role }) => role === "tool").map((each) => [each.toolCallId, each]));
  }

  /** A rejoined run repeats the steps that it has saved, so whatever starts again is emptied first. */
  apply(event) {
    switch (event.type) {
      case "MESSAGES_SNAPSHOT":
        // A copy: later events add to these messages, and the inspector shows this event as it came.
        return this.replace(structuredClone(event.messages));
      case "TEXT_MESSAGE_START":
      case "REASONING_MESSAGE_START":
        this.#message(event.messageId, event.role).content = "";
        return;
      case "TEXT_MESSAGE_CONTENT":
      case "REASONING_MESSAGE_CONTENT":
        this.byId.get(event.messageId).content += event.delta;
        return;
      case "TEXT_MESSAGE_END":
        this.byId.get(event.messageId).metadata = event.metadata;
        return;
      case "TOOL_CALL_START":
        this.#call(event).function = { name: event.toolCallName, arguments: "" };
        return;
      case "TOOL_CALL_ARGS":
        this.calls.get(event.toolCallId).function.arguments += event.delta;
        return;
      case "TOOL_CALL_RESULT": {
        const { toolCallId, content, metadata } = event;
        const result = { toolCallId, content, metadata, error: metadata?.error };
        this.results.set(event.toolCallId, Object.assign(this.#message(event.messageId, "tool"), result));
      }
    }
  }

  #message(id, role) {
    if (!this.byId.has(id)) {
      this.byId.set(id, { id, role });
      this.messages.push(this.byId.get(id));
    }
    return this.byId.get(id);
  }

  #call({ toolCallId: id, parentMessageId }) {
    if (!this.calls.has(id)) {
      this.calls.set(id, { id });
      (this.#message(parentMessageId, "assistant").toolCalls ??= []).push(this.calls.get(id));
    }
    return this.calls.get(id);
  }
}
