// Line icons on a 20-unit grid.
import { html } from "../view.js";

const FRAME = "M5 3.5h10a2 2 0 0 1 2 2v9a2 2 0 0 1-2 2H5a2 2 0 0 1-2-2v-9a2 2 0 0 1 2-2z";
const RING = "M10 3a7 7 0 1 0 0 14 7 7 0 0 0 0-14z";
const THUMB =
  "M6.5 9v7.5h-3V9zM6.5 9l3-6c1.5 0 2.2 1 2 2.3L11 8h4.2c1 0 1.7.9 1.4 1.9l-1.4 5.4c-.2.7-.8 1.2-1.5 1.2H6.5";
const PATHS = {
  alert: `${RING}M10 6.5v4M10 13.4v.1`,
  attach: "M15.5 9.5l-5.6 5.6a3.5 3.5 0 0 1-5-5l6-6a2.4 2.4 0 0 1 3.4 3.4l-5.9 5.9a1.2 1.2 0 0 1-1.7-1.7L12 6.4",
  back: "M12 5.5L7.5 10l4.5 4.5",
  check: "M4.5 10.5l3.5 3.5 7.5-8",
  chevron: "M8 5.5l4.5 4.5L8 14.5",
  clock: `${RING}M10 6v4l2.5 2`,
  close: "M5 5l10 10M15 5L5 15",
  copy: "M7.5 7.5h9v9h-9zM12.5 4.5v-1h-9v9h1",
  edit: "M3.5 16.5l.8-3.6 9.2-9.2 2.8 2.8-9.2 9.2zM11.5 5.7l2.8 2.8",
  file: "M5 3h6.5L15 6.5V17H5zM11 3v4h4",
  info: `${RING}M10 9.5v4M10 6.6v.1`,
  inspector: `${FRAME}M12 3.5v13`,
  leave: "M8 3.5H4v13h4M8.5 10H17M14 7l3 3-3 3",
  memory: "M5.5 3.5h9v13L10 13l-4.5 3.5z",
  menu: "M3.5 5.5h13M3.5 10h13M3.5 14.5h13",
  person: "M10 3.5a3 3 0 1 0 0 6 3 3 0 0 0 0-6zM4 16.5c.5-2.8 3-4.3 6-4.3s5.5 1.5 6 4.3",
  plus: "M10 4v12M4 10h12",
  question: `${RING}M8 8.2a2 2 0 1 1 3 1.7c-.6.4-1 .7-1 1.4M10 13.7v.1`,
  reload: "M16 10a6 6 0 1 1-2-4.5L16 7.5M16 3.5v4h-4",
  search: "M9 3.5a5.5 5.5 0 1 0 0 11 5.5 5.5 0 0 0 0-11zM13 13l3.5 3.5",
  send: "M10 16V4.5M5 9.5l5-5 5 5",
  shield: "M10 2.8l6 2.2v4.7c0 3.5-2.4 6.2-6 7.5-3.6-1.3-6-4-6-7.5V5zM7.5 10l1.8 1.8 3.2-3.5",
  stop: "M6.5 6.5h7v7h-7z",
  theme: `${RING}M10 3v14M10 7h6M10 10h7M10 13h6`,
  "thumb-down": THUMB, // the stylesheet turns it over
  "thumb-up": THUMB,
  tool: "M6.5 6L3 10l3.5 4M13.5 6L17 10l-3.5 4M11.2 4.5l-2.4 11",
  trash: "M4 6h12M8 6V3.5h4V6M5.5 6l.7 10.5h7.6L14.5 6",
};

/** One of the icons above by its `name`, or a `path` of your own. */
export function Icon({ name = "own", path = PATHS[name] }) {
  return html`<svg viewBox="0 0 20 20" class="icon icon-${name}" aria-hidden="true"><path d=${path} /></svg>`;
}

export function Logo() {
  return html`<img class="logo" src=${new URL("../logo.svg", import.meta.url).href} alt="" />`;
}
