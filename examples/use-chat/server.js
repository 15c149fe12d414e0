// Serves the page, and passes /chat on to Roundel, so that the page needs no CORS.
import { readFileSync } from "node:fs";
import { createServer, request as httpRequest } from "node:http";
import { pipeline } from "node:stream";

const { ROUNDEL_URL = "http://127.0.0.1:8000", PORT = 3000 } = process.env;

const files = new Map([
  ["/", ["text/html", readFileSync("index.html")]],
  ["/app.js", ["text/javascript", readFileSync("dist/app.js")]],
]);

function passOn(request, response, path) {
  const { method, headers } = request;
  const upstream = httpRequest(ROUNDEL_URL + path, { method, headers }, (answer) => {
    response.writeHead(answer.statusCode, answer.headers).flushHeaders();
    pipeline(answer, response, () => {}); // either side's end closes the other
  });
  upstream.on("error", () => response.headersSent || response.writeHead(502).end("The desk cannot be reached."));
  request.pipe(upstream);
}

createServer((request, response) => {
  const { pathname, search } = URL.parse(request.url, "http://localhost") ?? { pathname: "" };
  if (/^\/chat(\/|$)/.test(pathname)) return passOn(request, response, pathname + search);
  if (!files.has(pathname)) return response.writeHead(404).end();
  const [type, body] = files.get(pathname);
  response.writeHead(200, { "content-type": `${type}; charset=utf-8` }).end(body);
}).listen(PORT, "127.0.0.1", () => console.log(`Open http://127.0.0.1:${PORT}`));
