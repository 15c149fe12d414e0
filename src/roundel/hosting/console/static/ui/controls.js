// The controls that every part of the page uses.
import { html, useId, useLayoutEffect, useRef } from "../view.js";
import { Icon } from "./icons.js";

/** `kind` is "primary", "danger" or nothing. */
export function Button({ kind = "", ...props }) {
  return html`<button type="button" class="button ${kind}" ...${props} />`;
}

export function IconButton({ icon, label, kind = "", buttonRef, ...props }) {
  return html`
    <button ref=${buttonRef} type="button" class="icon-button ${kind}" title=${label} aria-label=${label} ...${props}>
      <${Icon} name=${icon} />
    </button>
  `;
}

/** What stands in for content that is missing: a heading, a hint, and perhaps something to do. */
export function Empty({ title, hint, children }) {
  return html`
    <div class="empty">
      <h2>${title}</h2>
      ${hint && html`<p>${hint}</p>`}${children}
    </div>
  `;
}

export function Loading({ children }) {
  return html`
    <div class="empty" role="status">
      <span class="spinner" />
      ${children}
    </div>
  `;
}

/** It is on the page also while it is empty, so that a screen reader announces what comes. */
export function Problem({ children }) {
  return html`<p class="problem" role="alert">${children}</p>`;
}

/** Modal for as long as it is drawn. Escape calls `onClose`, and the focus then returns to where it was. */
export function Dialog({ title, onClose, children }) {
  const dialog = useRef();
  const titleId = useId();
  useLayoutEffect(() => {
    const element = dialog.current;
    element.showModal();
    return () => element.close();
  }, []);
  // One that is taken off the page says "close" too, and late, when another may have opened.
  const onDismissed = ({ target }) => target.isConnected && onClose();
  return html`
    <dialog ref=${dialog} aria-labelledby=${titleId} onClose=${onDismissed}>
      <h2 id=${titleId}>${title}</h2>
      ${children}
    </dialog>
  `;
}

/** A ref for an element that takes the focus when it appears. */
export function useFocus() {
  const element = useRef();
  useLayoutEffect(() => element.current.focus(), []);
  return element;
}

/** For a button that can appear under the pointer between the two clicks of a double click that meant another. */
export function unlessDoubleClick(onClick) {
  return (event) => {
    if (event.detail > 1) event.preventDefault();
    else onClick?.(event);
  };
}

/** Enter sends a text area's form. With Shift, or while an input method is composing, it does what it always does. */
export function submitOnEnter(event) {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  event.target.form.requestSubmit();
}

/** A form's `onSubmit` that stays on the page. */
export function submitted(action) {
  return (event) => {
    event.preventDefault();
    action(event);
  };
}
