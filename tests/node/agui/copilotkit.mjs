// CopilotKit's browser core, talking to its runtime, which talks to the server.
import { once } from "node:events";
import { createServer } from "node:http";
import { createRequire } from "node:module";
import { approvals, headers, pick, report, say, sharedScenarios, url } from "./common.mjs";

// The example's packages, which are too large to install twice.
const require = createRequire(new URL("../../../examples/copilotkit/", import.meta.url));
const { HttpAgent } = require("@ag-ui/client");
const { CopilotKitCore } = require("@copilotkit/core");
const { CopilotRuntime } = require("@copilotkit/runtime/v2");
const { createCopilotNodeListener } = require("@copilotkit/runtime/v2/node");
const { z } = require("zod");

const runtime = new CopilotRuntime({
  agents: { desk: new HttpAgent({ url }) },
  identifyUser: () => ({ id: "ada", name: "Ada" }),
});
const server = createServer(createCopilotNodeListener({ runtime, basePath: "/copilotkit" })).listen(0, "127.0.0.1");
await once(server, "listening");
const runtimeUrl = `http://127.0.0.1:${server.address().port}/copilotkit`;

globalThis.window ??= {}; // the core connects only in a browser
let core;

async function connect(threadId) {
  const tools = [{ ...pick, parameters: z.object({}), handler: async () => "red" }];
  core = new CopilotKitCore({ runtimeUrl, headers, tools });
  while (!core.getAgent("desk")) await new Promise((resolve) => setTimeout(resolve, 10));
  return Object.assign(core.getAgent("desk"), { threadId });
}

const run = (agent, parameters) => core.runAgent({ agent, ...parameters });

await report(connect, {
  ...sharedScenarios(run, (agent) => core.stopAgent({ agent })),
  async approval(agent) {
    say(agent, "refund");
    await run(agent);
    // CopilotKit's interrupt hook also adds the answer as the call's result.
    const [{ toolCallId }] = agent.pendingInterrupts;
    agent.addMessage({ id: "answer", role: "tool", toolCallId, content: '{"approved":true}' });
    await run(agent, { resume: approvals(agent) });
    say(agent, "hello");
    await run(agent);
  },
  async frontend(agent) {
    say(agent, "pick");
    await run(agent);
  },
});
