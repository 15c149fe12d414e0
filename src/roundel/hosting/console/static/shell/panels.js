// Opens and closes the two side panels. Where there is no room beside the page, a panel covers it.
import { useEvent, useLayoutEffect, useRef, useState } from "../view.js";

// The same widths as in layout.css.
const roomForSidebar = matchMedia("(min-width: 760px)");
const roomForInspector = matchMedia("(min-width: 1100px)");
const REMEMBERED = "roundel.inspector";

/** Each panel has `isOpen`, `isCovering`, `setOpen`, and refs for its `element` and for the `button` that opens it. */
export function usePanels({ inspectsAtFirst }) {
  const isWanted = JSON.parse(localStorage[REMEMBERED] ?? inspectsAtFirst);
  const sidebar = usePanel(roomForSidebar, true);
  const inspector = usePanel(roomForInspector, isWanted, (isOpen) => localStorage.setItem(REMEMBERED, isOpen));
  const covering = [sidebar, inspector].find((panel) => panel.isCovering);
  const uncover = () => covering?.setOpen(false);
  useEvent(window, "keydown", (event) => {
    if (event.key === "Escape" && !event.defaultPrevented && !document.querySelector("dialog")) uncover();
  });
  return { sidebar, inspector, covering, uncover };
}

/** Where there is `room`, it is open if it `isWanted`, and `onChoice` hears of the user's choices. */
function usePanel(room, isWanted, onChoice) {
  const [choice, setChoice] = useState(null);
  const [hasRoom, setHasRoom] = useState(room.matches);
  const element = useRef();
  const button = useRef();
  useEvent(room, "change", () => {
    setHasRoom(room.matches);
    setChoice(null);
  });
  useLayoutEffect(() => {
    if (choice === true) element.current?.querySelector("button:not([tabindex='-1']), a").focus();
    if (choice === false) button.current?.focus();
  }, [choice]);

  function setOpen(isOpen) {
    if (hasRoom) onChoice?.(isOpen);
    setChoice(isOpen);
  }

  const isOpen = choice ?? (hasRoom && isWanted);
  return { isOpen, isCovering: isOpen && !hasRoom, setOpen, element, button };
}
