// Files as AG-UI parts, and those parts on the page.
import { h } from "./dom.js";
import { icon } from "./icons.js";

export async function readFile(file) {
  const reader = new FileReader();
  await new Promise((resolve, reject) => {
    Object.assign(reader, { onload: resolve, onerror: () => reject(reader.error) }).readAsDataURL(file);
  });
  const mimeType = file.type || "application/octet-stream";
  const type = /^(image|audio|video)\//.exec(mimeType)?.[1] ?? "document";
  return { type, source: { type: "data", mimeType, value: reader.result.slice(reader.result.indexOf(",") + 1) } };
}

/** Only inline data is shown. An address stays text, so that nothing is fetched. */
export function mediaView({ type, source }) {
  const label = [icon("file"), h("span", {}, source.type === "data" ? source.mimeType : source.value)];
  if (source.type !== "data") return h("span.chip", {}, label);
  const src = `data:${source.mimeType};base64,${source.value}`;
  if (type === "image") return h("img.media", { src, alt: "Attached image" });
  if (type === "audio" || type === "video") return h(`${type}.media`, { src, controls: true });
  return h("a.chip", { href: src, download: "attachment", title: "Download" }, label);
}
