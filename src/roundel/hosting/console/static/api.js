// Requests to the host, with one caller's credentials.
import { Store } from "./state/store.js";

/** A refusal, or with the status 0 a host that could not be reached. `code` is the host's own, if it answered. */
export class ApiError extends Error {
  constructor(status, { code, message, id } = {}) {
    const words = message ?? `The server answered with status ${status}.`;
    super(id && status >= 500 ? `${words} (error ${id})` : words);
    this.status = status;
    this.code = code;
  }
}

export class Api extends Store {
  /** Whether requests are waiting for a new key. */
  isExpired = false;

  /** After a 401, `renew(isUrgent)` resolves when there is a new `key`, and the request is then sent again. */
  constructor(key, renew) {
    super();
    this.key = key;
    this.renew = renew;
  }

  /** `body` is a Blob or JSON data. A request `isUrgent` if the user has just asked for it. */
  async request(method, url, { isUrgent = method !== "GET", ...options } = {}) {
    for (;;) {
      const key = this.key;
      const response = await send(method, url, key, options);
      if (response.ok) return response;
      const refusal = await response.json().catch(() => null);
      if (response.status !== 401 || !this.renew) throw new ApiError(response.status, refusal?.error ?? undefined);
      if (key === this.key) await unlessAborted(this.renew(isUrgent), options.signal);
    }
  }

  async get(url, options) {
    const response = await this.request("GET", url, options);
    return parseJson(await response.text());
  }
}

async function send(method, url, key, { body, headers: extra, signal }) {
  const headers = new Headers(extra);
  if (key) headers.set("Authorization", `Bearer ${key}`);
  if (body && !(body instanceof Blob)) {
    headers.set("Content-Type", "application/json");
    body = JSON.stringify(body);
  }
  try {
    return await fetch(url, { method, body, headers, signal });
  } catch {
    throw unreachable();
  }
}

const unreachable = () => new ApiError(0, { message: "The server cannot be reached. Check your connection." });

function unlessAborted(promise, signal) {
  return new Promise((resolve, reject) => {
    signal?.addEventListener("abort", () => reject(unreachable()));
    promise.then(resolve);
  });
}

/** An integer that a number would round, such as a 64-bit id, keeps its digits where the browser has `rawJSON`. */
export function parseJson(text) {
  return JSON.parse(text, (_, value, context) => {
    const wouldRound = Number.isInteger(value) && !Number.isSafeInteger(value);
    return context && wouldRound ? JSON.rawJSON(context.source) : value;
  });
}

export const consoleUrl = (name) => new URL(`../api/${name}`, import.meta.url);

/** An agent's thread list, or what is under it: `threadsUrl(agent, thread, "runs", run, "cancel")`. */
export const threadsUrl = (agent, ...parts) =>
  [agent.url.replace(/\/$/, ""), "threads", ...parts.map(encodeURIComponent)].join("/");

/** Not `crypto.randomUUID`, which pages served over plain HTTP lack. */
export const newId = () =>
  Array.from(crypto.getRandomValues(new Uint8Array(16)), (byte) => byte.toString(16).padStart(2, "0")).join("");

/** The `{id, event}` of each frame that the host writes. EventSource cannot send a key or a body. */
export async function* readEvents(response, signal) {
  const reader = response.body.pipeThrough(new TextDecoderStream(), { signal }).getReader();
  let rest = "";
  let id = null;
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const lines = chunk.value.split("\n");
    lines[0] = rest + lines[0];
    rest = lines.pop();
    for (const line of lines) {
      if (line.startsWith("id: ")) id = line.slice(4);
      else if (line.startsWith("data: ")) yield { id, event: parseJson(line.slice(6)) };
    }
  }
}

/** How long to wait before another try, after this many have failed. */
export function pauseAfter(failures) {
  return new Promise((resolve) => setTimeout(resolve, Math.min(250 * 2 ** failures, 5000)));
}
