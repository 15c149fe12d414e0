// Opens and closes the two side panels. Where there is no room beside the chat, a panel covers it.
import { h } from "./dom.js";
import { iconButton } from "./icons.js";

// The same widths as in layout.css.
const roomForSidebar = matchMedia("(min-width: 760px)");
const roomForInspector = matchMedia("(min-width: 1100px)");

/** `onToggle` is called when a panel has opened or closed. The inspector's place is remembered. */
export function panels({ sidebar, main, inspector, onToggle, signal }) {
  const menuButton = iconButton("menu", "Menu", () => set("sidebar", true), ".menu");
  const inspectorButton = iconButton("inspector", "Inspector", () => set("inspector", !open.inspector));
  const scrim = h("div.scrim", { onclick: uncover });
  const open = { sidebar: false, inspector: roomForInspector.matches && localStorage["roundel.inspector"] !== "false" };
  const covering = () =>
    open.sidebar && !roomForSidebar.matches ? "sidebar" : open.inspector && !roomForInspector.matches && "inspector";

  function draw() {
    const cover = covering();
    sidebar.hidden = !roomForSidebar.matches && !open.sidebar;
    inspector.element.hidden = !open.inspector;
    scrim.hidden = !cover;
    main.inert = Boolean(cover);
    sidebar.inert = cover === "inspector";
    menuButton.setAttribute("aria-expanded", open.sidebar);
    inspectorButton.setAttribute("aria-expanded", open.inspector);
  }

  function set(name, value) {
    open[name] = value;
    if (name === "inspector" && roomForInspector.matches) localStorage["roundel.inspector"] = value;
    draw();
    onToggle();
    if (!value) (name === "sidebar" ? menuButton : inspectorButton).focus();
    else (name === "sidebar" ? sidebar.querySelector("button, select") : inspector).focus();
  }

  function uncover() {
    if (covering()) set(covering(), false);
  }

  const onResize = () => {
    open.sidebar = false;
    open.inspector &&= roomForInspector.matches;
    draw();
  };
  for (const room of [roomForSidebar, roomForInspector]) room.addEventListener("change", onResize, { signal });
  addEventListener("keydown", ({ key }) => key === "Escape" && !document.querySelector("dialog") && uncover(), {
    signal,
  });
  draw();
  return { menuButton, inspectorButton, scrim, uncover, closeInspector: () => set("inspector", false) };
}
