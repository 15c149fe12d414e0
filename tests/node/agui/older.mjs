// Clients from before protocol 1.0, on a turn that has everything which they cannot read.
import { HttpAgent as Oldest } from "@ag-ui/client-0.0.42";
import { HttpAgent as Newest } from "@ag-ui/client-0.0.59";
import { headers, pick, report, say, url } from "./common.mjs";

const clients = { "0.0.42": Oldest, "0.0.59": Newest };
const tools = [{ ...pick, parameters: { type: "object", properties: {} } }];

async function scenario(agent) {
  for (const content of ["think", "note", "pick", "research"]) {
    say(agent, content);
    await agent.runAgent({ tools });
  }
}

await report((name) => new clients[name]({ url, headers, threadId: name }), { "0.0.42": scenario, "0.0.59": scenario });
