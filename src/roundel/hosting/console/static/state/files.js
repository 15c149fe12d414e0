// Files on their way to the host and back.
import { newId, threadsUrl } from "../api.js";

export const REFERENCE = /\/files\/rf_[\w-]+$/;
const NATIVE = /^(image\/(png|jpeg|gif|webp)|application\/pdf)$/;
const CONTROL_CHARACTERS = /[\0-\x08\x0e-\x1a\x1c-\x1f]/;
const SAMPLE_BYTES = 4096;

/** Upload these files, one at a time, and put each in the conversation's draft. */
export async function attach(conversation, chosen, maxBytes) {
  const { draft } = conversation;
  const entries = chosen.map((file) => ({ id: newId(), name: file.name }));
  draft.set({ files: [...draft.files, ...entries], problems: [] });
  for (const [index, { id, name }] of entries.entries()) {
    try {
      const part = await upload(conversation, chosen[index], maxBytes);
      draft.set({ files: draft.files.map((file) => (file.id === id ? { ...file, part } : file)) });
    } catch (error) {
      const problem = `${name} was not attached. ${error.message}`;
      draft.set({ files: draft.files.filter((file) => file.id !== id), problems: [...draft.problems, problem] });
    }
  }
}

async function upload({ api, agent, id }, file, maxBytes) {
  if (file.size > maxBytes) throw new Error(`A file can have ${sizeOf(maxBytes)} at most.`);
  const body = await withTrueType(file);
  if (!body.size) throw new Error("It is empty.");
  const url = `${threadsUrl(agent, id, "files")}?${new URLSearchParams({ filename: file.name })}`;
  const response = await api.request("PUT", url, { body });
  return response.json();
}

const sizeOf = (bytes) => (bytes < 2 ** 20 ? `${bytes.toLocaleString()} bytes` : `${Math.floor(bytes / 2 ** 20)} MB`);

/** A browser goes by the name: a Dockerfile has no type, a CSV is a spreadsheet, and TypeScript a video. */
async function withTrueType(file) {
  if (NATIVE.test(file.type)) return file;
  const start = new Uint8Array(await file.slice(0, SAMPLE_BYTES).arrayBuffer());
  const encoding = encodingOf(start);
  const isBinary = CONTROL_CHARACTERS.test(new TextDecoder(encoding).decode(start));
  if (isBinary && !file.type.startsWith("text/")) {
    return new Blob([file], { type: file.type || "application/octet-stream" });
  }
  const text = decoded(await file.arrayBuffer(), encoding);
  if (text === null || text.includes("\0")) {
    throw new Error("Its text is not in UTF-8. Save it as UTF-8, and attach it again.");
  }
  return new Blob([text], { type: file.type.startsWith("text/") ? file.type : "text/plain" });
}

function encodingOf([first, second]) {
  if (first === 0xff && second === 0xfe) return "utf-16le";
  if (first === 0xfe && second === 0xff) return "utf-16be";
  return "utf-8";
}

function decoded(bytes, encoding) {
  try {
    return new TextDecoder(encoding, { fatal: true }).decode(bytes);
  } catch {
    return null;
  }
}

/** Only the reference's end is used, so the key goes to the agent's own path whatever the rest says. */
export async function fetchFile(api, agent, reference) {
  const response = await api.request("GET", agent.url.replace(/\/$/, "") + REFERENCE.exec(reference)[0]);
  return response.blob();
}

export function base64Of(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.slice(reader.result.indexOf(",") + 1));
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(blob);
  });
}

let fetching = Promise.resolve();

/** One file at a time, to stay within the caller's bytes in flight. A failure is the work's own to show. */
export function inTurn(work) {
  fetching = fetching.then(work).catch(() => {});
}
