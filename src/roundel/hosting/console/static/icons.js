// Line icons on a 20-unit grid.
import { h } from "./dom.js";

const FRAME = "M5 3.5h10a2 2 0 0 1 2 2v9a2 2 0 0 1-2 2H5a2 2 0 0 1-2-2v-9a2 2 0 0 1 2-2z";
const RING = "M10 3a7 7 0 1 0 0 14 7 7 0 0 0 0-14z";
const PATHS = {
  alert: `${RING}M10 6.5v4M10 13.4v.1`,
  attach: "M15.5 9.5l-5.6 5.6a3.5 3.5 0 0 1-5-5l6-6a2.4 2.4 0 0 1 3.4 3.4l-5.9 5.9a1.2 1.2 0 0 1-1.7-1.7L12 6.4",
  check: "M4.5 10.5l3.5 3.5 7.5-8",
  chevron: "M8 5.5l4.5 4.5L8 14.5",
  close: "M5 5l10 10M15 5L5 15",
  copy: "M7.5 7.5h9v9h-9zM12.5 4.5v-1h-9v9h1",
  edit: "M3.5 16.5l.8-3.6 9.2-9.2 2.8 2.8-9.2 9.2zM11.5 5.7l2.8 2.8",
  file: "M5 3h6.5L15 6.5V17H5zM11 3v4h4",
  inspector: `${FRAME}M12 3.5v13`,
  leave: "M8 3.5H4v13h4M8.5 10H17M14 7l3 3-3 3",
  menu: "M3.5 5.5h13M3.5 10h13M3.5 14.5h13",
  plus: "M10 4v12M4 10h12",
  reload: "M16 10a6 6 0 1 1-2-4.5L16 7.5M16 3.5v4h-4",
  send: "M10 16V4.5M5 9.5l5-5 5 5",
  shield: "M10 2.8l6 2.2v4.7c0 3.5-2.4 6.2-6 7.5-3.6-1.3-6-4-6-7.5V5zM7.5 10l1.8 1.8 3.2-3.5",
  stop: "M6.5 6.5h7v7h-7z",
  theme: `${RING}M10 3v14M10 7h6M10 10h7M10 13h6`,
  tool: "M6.5 6L3 10l3.5 4M13.5 6L17 10l-3.5 4M11.2 4.5l-2.4 11",
  trash: "M4 6h12M8 6V3.5h4V6M5.5 6l.7 10.5h7.6L14.5 6",
};

export function icon(name) {
  const [svg, path] = ["svg", "path"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  svg.setAttribute("viewBox", "0 0 20 20");
  svg.setAttribute("class", `icon icon-${name}`);
  svg.setAttribute("aria-hidden", "true");
  path.setAttribute("d", PATHS[name]);
  svg.append(path);
  return svg;
}

export const iconButton = (name, label, onclick, kind = "") =>
  h(`button.icon-button${kind}`, { type: "button", title: label, "aria-label": label, onclick }, icon(name));
