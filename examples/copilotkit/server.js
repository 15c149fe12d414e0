// Serves the page, and CopilotKit's runtime, which passes each run and its Authorization header on to Roundel.
import { createHash } from "node:crypto";
import { readFileSync } from "node:fs";
import { createServer } from "node:http";
import { HttpAgent } from "@ag-ui/client";
import { CopilotRuntime } from "@copilotkit/runtime/v2";
import { createCopilotNodeListener } from "@copilotkit/runtime/v2/node";

const { ROUNDEL_URL = "http://127.0.0.1:8000/support", PORT = 3000 } = process.env;

const runtime = new CopilotRuntime({
  agents: { default: new HttpAgent({ url: ROUNDEL_URL }) },
  // The runtime replays threads from its own memory without asking Roundel, so it too must tell callers apart.
  identifyUser: ({ headers }) => ({
    id: createHash("sha256").update(headers.get("authorization") ?? "").digest("hex"),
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
  if (!files.has(request.url)) return copilotkit(request, response);
  const [type, body] = files.get(request.url);
  response.writeHead(200, { "content-type": `${type}; charset=utf-8` }).end(body);
}).listen(PORT, "127.0.0.1", () => console.log(`Open http://127.0.0.1:${PORT}`));
