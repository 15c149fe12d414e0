// What the office's screens are built from.
import { Button, Empty, Loading, Problem, submitted, useFocus } from "../ui/controls.js";
import { shortTime } from "../ui/format.js";
import { Icon } from "../ui/icons.js";
import { html, useEffect, useLayoutEffect, useRef, useState } from "../view.js";
import { moment } from "./format.js";

const TYPING_MS = 300;

/** A list, and beside it whichever row is `open`. A narrow screen shows one at a time. */
export function Split({ open, hint, children }) {
  const list = useRef();
  const lastRow = useRef();
  useLayoutEffect(() => {
    if (open) {
      lastRow.current = list.current.querySelector("[aria-current=true]");
    } else {
      lastRow.current?.focus();
      lastRow.current = null;
    }
  });
  return html`
    <div class="split" data-is-open=${Boolean(open)}>
      <div class="split-list" ref=${list}>${children}</div>
      <div class="split-open">${open || html`<div class="empty"><p>${hint}</p></div>`}</div>
    </div>
  `;
}

/** The head of an open row. It takes the focus, so that the keyboard need not pass all the other rows. */
export function OpenHeader({ title, about, back, children }) {
  return html`
    <header class="open-header">
      <a class="icon-button" href=${back} title="Back to the list" aria-label="Back to the list">
        <${Icon} name="back" />
      </a>
      <div class="open-title">
        <h2 tabindex="-1" ref=${useFocus()}><bdi>${title}</bdi></h2>
        <p class="hint">${about}</p>
      </div>
      ${children}
    </header>
  `;
}

/** A ref for a section with `tabindex="-1"`. It takes the focus when the control in it that had it is taken away. */
export function useKeptFocus() {
  const section = useRef();
  const hadFocus = section.current?.contains(document.activeElement);
  useLayoutEffect(() => {
    if (hadFocus && document.activeElement === document.body) section.current?.focus({ preventScroll: true });
  });
  return section;
}

export function Row({ href, isOpen, title, time, children }) {
  return html`
    <li>
      <a class="office-row" href=${href} aria-current=${isOpen}>
        <strong><bdi>${title}</bdi></strong>
        <time datetime=${time} title=${moment(time)}>${shortTime(time)}</time>
        <span class="row-about">${children}</span>
      </a>
    </li>
  `;
}

/** Whose conversation it is, and with which agent. */
export function Whose({ admin, owner, agent }) {
  return html`<span><bdi>${admin.nameOf(owner)}</bdi> · <bdi>${agent}</bdi></span>`;
}

/** Draws `Pages`. `children` is a function of their items, and `none` is said if there are none. */
export function Paged({ pages, none, children }) {
  const { items, error } = pages;
  if (!items) return html`<${Pending} error=${error} again=${() => pages.refresh()} />`;
  const more = html`<${Button} aria-disabled=${pages.isReadingMore} onClick=${() => pages.more()}>Show more<//>`;
  return html`
    ${error && html`<${Problem}>This list may be out of date. ${error.message}<//>`}
    ${items.length ? children(items) : html`<p class="hint quiet">${none}</p>`}
    ${pages.next && html`<div class="more">${more}</div>`}
  `;
}

/** Stands in for what has not been read: it is on its way, or there was an `error`. */
export function Pending({ error, again }) {
  if (!error) return html`<${Loading}>Loading…<//>`;
  if (error.status === 404) {
    return html`<${Empty} title="Not found" hint="${error.message} It may have been deleted." />`;
  }
  const retry = again && html`<${Button} onClick=${again}>Try again<//>`;
  return html`<${Empty} title="This did not load" hint=${error.message}>${retry}<//>`;
}

/** `options` has each value's label. */
export function Choice({ label, options, value, onChange }) {
  const buttons = Object.entries(options).map(
    ([each, text]) => html`
      <button type="button" aria-pressed=${each === value} onClick=${() => onChange(each)}>${text}</button>
    `,
  );
  return html`<div class="choice" role="group" aria-label=${label}>${buttons}</div>`;
}

/** Tells `onChange` on Enter, or when the typing pauses. */
export function FilterField({ label, placeholder = label, value = "", onChange }) {
  const [text, setText] = useState(value);
  const tell = () => text.trim() === value || onChange(text.trim());
  useEffect(() => {
    const timer = setTimeout(tell, TYPING_MS);
    return () => clearTimeout(timer);
  }, [text]);
  return html`
    <form class="filter" onSubmit=${submitted(tell)}>
      <${Icon} name="search" />
      <input
        type="search"
        aria-label=${label}
        placeholder=${placeholder}
        value=${text}
        onInput=${(event) => setText(event.target.value)}
      />
    </form>
  `;
}

/**
 * Each of `columns` is `{title, cell(row), isNumber}`. A table that is too wide scrolls, also by keyboard.
 * Rows with controls need `keyOf(row)`, or the focus would stay in its place while the rows move under it.
 */
export function Table({ label, columns, rows, keyOf }) {
  const kind = (column) => (column.isNumber ? "number" : null);
  const cells = (row) => columns.map((column) => html`<td class=${kind(column)}>${column.cell(row)}</td>`);
  return html`
    <div class="office-table" role="region" aria-label=${label} tabindex="0">
      <table>
        <thead>
          <tr>
            ${columns.map((column) => html`<th scope="col" class=${kind(column)}>${column.title}</th>`)}
          </tr>
        </thead>
        <tbody>
          ${rows.map((row) => html`<tr key=${keyOf?.(row)}>${cells(row)}</tr>`)}
        </tbody>
      </table>
    </div>
  `;
}

/** Draws `items` a `step` at a time, from their start or their end. `children` is a function of those shown. */
export function InSteps({ items, step = 50, fromEnd = false, children }) {
  const [limit, setLimit] = useState(step);
  const left = items.length - limit;
  const which = fromEnd ? "earlier" : "more";
  const label = left > step ? `Show ${step} ${which} of ${left}` : `Show ${left} ${which}`;
  const showMore = () => setLimit(limit + step);
  const more = left > 0 && html`<div class="more"><${Button} onClick=${showMore}>${label}<//></div>`;
  if (fromEnd) return html`${more}${children(items.slice(-limit))}`;
  return html`${children(items.slice(0, limit))}${more}`;
}

/** Has the browser save a file. A plain link could not send the caller's key. */
export function save(blob, name) {
  const href = URL.createObjectURL(blob);
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
