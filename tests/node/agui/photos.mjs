// The official client, which resends its whole transcript with each new photo.
import { randomBytes } from "node:crypto";
import { HttpAgent } from "@ag-ui/client";
import { headers, report, say, url } from "./common.mjs";

await report((threadId) => new HttpAgent({ url, headers, threadId }), {
  async photos(agent) {
    agent.addMessage({ id: "note", role: "system", content: "Be brief." });
    for (let count = 0; count < 8; count++) {
      const source = { type: "data", mimeType: "image/png", value: randomBytes(30_000).toString("base64") };
      say(agent, [
        { type: "text", text: "hello" },
        { type: "image", source, metadata: { filename: `${count}.png` } },
      ]);
      await agent.runAgent();
    }
  },
});
