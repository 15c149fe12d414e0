// Serves the page, and CopilotKit's runtime, which passes each run and its Authorization header on to Roundel.
import { createHash, randomUUID } from "node:crypto";
import { readFileSync } from "node:fs";
import { createServer } from "node:http";
import { setTimeout as sleep } from "node:timers/promises";
import { HttpAgent } from "@ag-ui/client";
import { CopilotRuntime, InMemoryAgentRunner } from "@copilotkit/runtime/v2";
import { createCopilotNodeListener } from "@copilotkit/runtime/v2/node";
import { from } from "rxjs";

const { ROUNDEL_URL = "http://127.0.0.1:8000/support", PORT = 3000 } = process.env;

async function readThread(threadId, headers) {
  const response = await fetch(`${ROUNDEL_URL}/threads/${encodeURIComponent(threadId)}`, { headers });
  if (response.status === 404) return { messages: [], state: {}, interrupts: [] };
  if (!response.ok) throw new Error(`HTTP ${response.status}`);
  return response.json();
}

/** A stored thread as the events of one run. A run that is at work is shown step by step, until it ends. */
async function* replay({ threadId, headers }) {
  const ids = { threadId, runId: randomUUID() };
  yield { type: "RUN_STARTED", ...ids };
  try {
    let thread = await readThread(threadId, headers);
    while (thread.activeRunId) {
      yield { type: "MESSAGES_SNAPSHOT", messages: thread.messages };
      await sleep(250);
      thread = await readThread(threadId, headers);
    }
    const { messages, state, interrupts } = thread;
    yield { type: "MESSAGES_SNAPSHOT", messages };
    yield { type: "STATE_SNAPSHOT", snapshot: state };
    yield { type: "RUN_FINISHED", ...ids, outcome: interrupts.length ? { type: "interrupt", interrupts } : undefined };
  } catch (error) {
    yield { type: "RUN_ERROR", message: `The conversation could not be loaded: ${error.message}` };
  }
}

/** Opens a thread from Roundel, where the stock runner has only what passed through this process. */
class RoundelRunner extends InMemoryAgentRunner {
  connect(request) {
    return from(replay(request));
  }
}

const runtime = new CopilotRuntime({
  agents: { default: new HttpAgent({ url: ROUNDEL_URL }) },
  runner: new RoundelRunner(),
  // The runtime lists and stops runs from its own memory without asking Roundel, so it too must tell callers apart.
  identifyUser: ({ headers }) => ({
    id: createHash("sha256")
      .update(headers.get("authorization") ?? "")
      .digest("hex"),
    name: "Customer",
  }),
});
const copilotkit = createCopilotNodeListener({ runtime, basePath: "/copilotkit", cors: false });

const files = new Map([
  ["/", ["text/html", readFileSync("index.html")]],
  ["/app.js", ["text/javascript", readFileSync("dist/app.js")]],
  ["/app.css", ["text/css", readFileSync("dist/app.css")]],
]);

createServer((request, response) => {
  const [path] = request.url.split("?");
  if (!files.has(path)) return copilotkit(request, response);
  const [type, body] = files.get(path);
  // An image in an answer is fetched unasked, and its address could carry the conversation to anyone.
  const policy = "img-src 'self' data: blob:";
  response.writeHead(200, { "content-type": `${type}; charset=utf-8`, "content-security-policy": policy }).end(body);
}).listen(PORT, "127.0.0.1", () => console.log(`Open http://127.0.0.1:${PORT}`));
