// Builds elements. A string is always a text node, never markup.

/** `h("p.note", {onclick}, "text")`. Dashed names are attributes and the rest properties. Falsy children are left out. */
export function h(selector, properties = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  for (const [name, value] of Object.entries(properties)) {
    if (name.includes("-") || name === "role") element.setAttribute(name, value);
    else element[name] = value;
  }
  return fill(element, ...children);
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(2).filter(Boolean));
  return element;
}

/** Make `nodes` the children, and move none that is in its place: that would lose its focus and selection. */
export function arrange(parent, nodes) {
  const wanted = new Set(nodes);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  let next = parent.firstElementChild;
  for (const node of nodes) {
    if (node === next) next = next.nextElementSibling;
    else parent.insertBefore(node, next);
  }
}

/** Wraps `draw` so that it runs only when its arguments differ from the last call's. */
export function onChange(draw) {
  let last;
  return (...values) => {
    if (last?.length === values.length && values.every((value, index) => value === last[index])) return;
    last = values;
    draw(...values);
  };
}

/** Views by key, each made once. Call the result with `[key, make]` pairs; views that are left out are forgotten. */
export function keyed() {
  let views = new Map();
  return (entries) => {
    views = new Map(entries.map(([key, make]) => [key, views.get(key) ?? make()]));
    return entries.map(([key]) => views.get(key));
  };
}

export const logo = () => h("img.logo", { src: new URL("logo.svg", import.meta.url), alt: "" });

/** For a button that can appear under the pointer between the two clicks of a double click that meant another. */
export const unlessDoubleClick = (onclick) => (event) => event.detail > 1 || onclick();

export const button = (label, onclick, kind = "") => h(`button.button${kind}`, { type: "button", onclick }, label);

/** What stands in for content that is missing: a heading, a hint, and perhaps something to do. */
export const empty = (title, hint, ...actions) =>
  h("div.empty", {}, h("h2", {}, title), hint && h("p", {}, hint), actions);

export const loading = (text) => h("div.empty", { role: "status" }, h("span.spinner"), text);

/** JSON with indentation. A string is taken for JSON text, and is left as it is if that would change a number. */
export function pretty(value) {
  if (typeof value !== "string") return JSON.stringify(value, null, 2);
  try {
    return /\d{16}/.test(value) ? value : JSON.stringify(JSON.parse(value), null, 2);
  } catch {
    return value;
  }
}
