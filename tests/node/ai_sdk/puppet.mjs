// The class behind `useChat`, worked by a test: each line of input is a command, and gets a line in answer.
import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";
import { format } from "node:util";

const ai = await import(process.argv[2]);

const warnings = [];
console.warn = console.error = console.info = (...parts) => warnings.push(format(...parts));
process.on("warning", (warning) => warnings.push(warning.message));

class State {
  status = "ready";
  error = undefined;
  constructor(messages) {
    this.messages = messages;
  }
  snapshot = (value) => structuredClone(value);
  pushMessage = (message) => (this.messages = [...this.messages, structuredClone(message)]);
  popMessage = () => (this.messages = this.messages.slice(0, -1));
  replaceMessage = (index, message) => (this.messages = this.messages.with(index, structuredClone(message)));
}

class Chat extends ai.AbstractChat {}

let chats = [];

const commands = {
  open({ id, api, headers, body, messages }) {
    const seen = { data: [], calls: [], posts: 0 };
    const counted = (url, init) => {
      if (init.method === "POST" && ++seen.posts > 10) throw new Error("The chat keeps sending by itself.");
      return fetch(url, init);
    };
    const chat = new Chat({
      id,
      state: new State(messages),
      transport: new ai.DefaultChatTransport({ api, headers, body, fetch: counted }),
      sendAutomaticallyWhen: (state) =>
        ai.lastAssistantMessageIsCompleteWithApprovalResponses(state) ||
        ai.lastAssistantMessageIsCompleteWithToolCalls(state),
      onData: (part) => seen.data.push(part),
      onToolCall: ({ toolCall }) => void seen.calls.push(toolCall.toolName),
    });
    return chats.push({ chat, seen }) - 1;
  },

  /** Calls a method, and does not wait for the request that it makes. */
  async call({ number, method, argument }) {
    chats[number].chat[method](argument ?? undefined).catch((error) => warnings.push(error.stack));
    await sleep(0);
  },

  /** The chat once it is at rest, or once its messages hold the text `until`. */
  async look({ number, until }) {
    const { chat, seen } = chats[number];
    const isBusy = () => ["submitted", "streaming"].includes(chat.status);
    while (until ? !JSON.stringify(chat.messages).includes(until) : isBusy()) await sleep(2);
    const { messages, status, error } = chat;
    if (messages.length) await ai.validateUIMessages({ messages }).catch((error) => warnings.push(error.message));
    return { messages, status, error: error?.message ?? null, ...seen };
  },

  async close() {
    await Promise.all(chats.map(({ chat }) => chat.stop()));
    chats = [];
    return warnings.splice(0);
  },
};

createInterface({ input: process.stdin })
  .on("line", async (line) => {
    const { command, ...given } = JSON.parse(line);
    process.stdout.write(`${JSON.stringify((await commands[command](given)) ?? null)}\n`);
  })
  .on("close", () => process.exit());
