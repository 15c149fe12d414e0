// The sources that an answer cites.

import { fill, h, onChange } from "./dom.js";
import { icon } from "./icons.js";

export function sourcesView() {
  const element = h("div.sources");
  const update = onChange((citations) => {
    const distinct = new Map(citations?.map((each) => [JSON.stringify([each.url, each.documentId, each.quote]), each]));
    fill(element, [...distinct.values()].map(source));
    element.hidden = !distinct.size;
  });
  return { element, update };
}

function source({ title, url, documentId, heading, page, quote }) {
  const name = title ?? documentId ?? url;
  const label = [heading?.startsWith(name) ? heading : [name, heading].filter(Boolean).join(" > "), page && `page ${page}`];
  const link = /^https?:\/\//i.test(url) && h("a", { href: url, target: "_blank", rel: "noopener noreferrer" }, url);
  const summary = h("summary", {}, icon("chevron"), `Source: ${label.filter(Boolean).join(", ")}`);
  return h("details.source", {}, summary, h("div.thoughts", { dir: "auto" }, quote, quote && link && "\n", link));
}
