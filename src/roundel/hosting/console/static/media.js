// Files as AG-UI parts, and those parts on the page.
import { fill, h } from "./dom.js";
import { icon } from "./icons.js";

const REFERENCE = /\/files\/rf_[\w-]+$/;

async function base64Of(blob) {
  const reader = new FileReader();
  await new Promise((resolve, reject) => {
    Object.assign(reader, { onload: resolve, onerror: () => reject(reader.error) }).readAsDataURL(blob);
  });
  return reader.result.slice(reader.result.indexOf(",") + 1);
}

export async function readFile(file) {
  const mimeType = file.type || "application/octet-stream";
  const type = /^(image|audio|video)\//.exec(mimeType)?.[1] ?? "document";
  return { type, source: { type: "data", mimeType, value: await base64Of(file) }, metadata: { filename: file.name } };
}

/** Inline data and the host's references are shown. Any other address stays text, so that nothing is fetched. */
export function mediaView({ type, source, metadata }, conversation) {
  const name = metadata?.filename;
  if (source.type === "data") return inlineView(type, source, name);
  if (!REFERENCE.test(source.value)) return h("span.chip", {}, label(source.value));
  const link = downloadView(source.value, conversation, name ?? source.mimeType, name ?? "attachment");
  if (type === "document") return link;
  inTurn(async () => {
    const value = await base64Of(await fetchFile(source.value, conversation));
    link.replaceWith(inlineView(type, { ...source, value }, name));
  });
  return link;
}

/** Saves what a reference stands for. A plain link could not send the caller's key. */
export function downloadView(reference, conversation, text, filename) {
  async function onclick() {
    try {
      const href = URL.createObjectURL(await fetchFile(reference, conversation));
      h("a", { href, download: filename }).click();
      setTimeout(() => URL.revokeObjectURL(href), 60_000);
    } catch (error) {
      fill(element, label(`${text}: ${error.message}`));
    }
  }
  const element = h("button.chip", { type: "button", title: "Download", onclick }, label(text));
  return element;
}

const label = (text) => [icon("file"), h("span", {}, text)];

function inlineView(type, { mimeType, value }, name) {
  const src = `data:${mimeType};base64,${value}`;
  if (type === "image") return h("img.media", { src, alt: "Attached image", title: name ?? "" });
  if (type === "audio" || type === "video") return h(`${type}.media`, { src, controls: true });
  return h("a.chip", { href: src, download: name ?? "attachment", title: "Download" }, label(name ?? mimeType));
}

/** Only the reference's end is used, so the key goes to the agent's own path whatever the rest says. */
async function fetchFile(reference, { api, agent }) {
  const response = await api.request("GET", agent.url.replace(/\/$/, "") + REFERENCE.exec(reference)[0]);
  return response.blob();
}

// One file at a time, to stay within the caller's bytes in flight. One that fails remains a button to try again.
let fetching = Promise.resolve();
function inTurn(work) {
  fetching = fetching.then(work).catch(() => {});
}
