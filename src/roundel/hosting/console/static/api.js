// Requests to the host, with one caller's credentials.

/** A refusal, or with the status 0 a host that could not be reached. */
export class ApiError extends Error {
  constructor(status, { message, id } = {}) {
    super((message ?? `The server answered with status ${status}.`) + (id && status >= 500 ? ` (error ${id})` : ""));
    this.status = status;
  }
}

export class Api {
  /** `onUnauthorized` is called on each 401, as when a token has expired. */
  constructor(key) {
    this.headers = key ? { Authorization: `Bearer ${key}` } : {};
    this.onUnauthorized = () => {};
  }

  async request(method, url, { body, headers, signal } = {}) {
    const type = body ? { "Content-Type": "application/json" } : {};
    const options = { method, signal, body: JSON.stringify(body), headers: { ...this.headers, ...type, ...headers } };
    const response = await fetch(url, options).catch(() => {
      throw new ApiError(0, { message: "The server cannot be reached. Check that it is running." });
    });
    if (response.ok) return response;
    const refusal = await response.json().catch(() => null);
    const error = new ApiError(response.status, refusal?.error ?? undefined);
    if (response.status === 401) this.onUnauthorized(error);
    throw error;
  }

  async get(url, options) {
    return parseJson(await (await this.request("GET", url, options)).text());
  }
}

/** An integer that a number would round, such as a 64-bit id, keeps its digits where the browser has `rawJSON`. */
export const parseJson = (text) =>
  JSON.parse(text, (_, value, context) =>
    context && Number.isInteger(value) && !Number.isSafeInteger(value) ? JSON.rawJSON(context.source) : value,
  );

export const consoleUrl = (name) => new URL(`api/${name}`, import.meta.url);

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
