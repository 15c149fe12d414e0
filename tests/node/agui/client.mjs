// The official client, as an application would drive it.
import { HttpAgent } from "@ag-ui/client";
import { approvals, headers, pick, report, say, sharedScenarios, url } from "./common.mjs";

const tools = [{ ...pick, parameters: { type: "object", properties: {} } }];
const run = (agent, parameters) => agent.runAgent({ tools, ...parameters });

await report((threadId) => new HttpAgent({ url, headers, threadId }), {
  ...sharedScenarios(run, (agent) => agent.abortRun()),
  async approval(agent) {
    say(agent, "refund");
    await run(agent);
    const resume = approvals(agent);
    await run(agent, { resume });
    await run(agent, { resume });
    say(agent, "hello");
    await run(agent);
  },
  async frontend(agent) {
    say(agent, "pick");
    await run(agent);
    agent.addMessage({ id: "picked", role: "tool", toolCallId: agent.messages[1].toolCalls[0].id, content: "red" });
    await run(agent);
  },
});
