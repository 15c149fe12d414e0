// Preact with htm's templates. A string in a template is always text, never markup.
import { useLayoutEffect, useReducer } from "./vendor/hooks.js";
import htm from "./vendor/htm.js";
import { h } from "./vendor/preact.js";

export { useContext, useEffect, useId, useLayoutEffect, useMemo, useRef, useState } from "./vendor/hooks.js";
export { Component, createContext, Fragment, render } from "./vendor/preact.js";

export const html = htm.bind(h);

/** Draws the component again whenever the store changes. Gives the store, which may be null. */
export function useStore(store) {
  const [, draw] = useReducer((count) => count + 1, 0);
  useLayoutEffect(() => store?.subscribe(draw), [store]);
  return store;
}

/** Listens to an event for as long as the component is on the page. */
export function useEvent(target, name, listener) {
  useLayoutEffect(() => {
    target.addEventListener(name, listener);
    return () => target.removeEventListener(name, listener);
  });
}
