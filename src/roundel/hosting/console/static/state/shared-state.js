// The JSON that the page shares with the agent's tools: the host's changes to it, and the user's.
import { parseJson } from "../api.js";

/** A copy of `document`, changed by the part of JSON Patch that the host writes: add, replace and remove. */
export function patched(document, operations) {
  const copy = parseJson(JSON.stringify(document));
  for (const { op, path, value } of operations) {
    const keys = path.split("/").slice(1).map(unescaped);
    const last = keys.pop();
    const parent = keys.reduce((node, key) => (Object.hasOwn(node, key) ? node[key] : {}), copy);
    if (Array.isArray(parent)) parent.splice(Number(last), op === "add" ? 0 : 1, ...(op === "remove" ? [] : [value]));
    else if (op === "remove") delete parent[last];
    else parent[last] = value;
  }
  return copy;
}

const unescaped = (key) => key.replaceAll("~1", "/").replaceAll("~0", "~");

/**
 * The user's edit of `base`, joined with whatever runs have made of `base` since.
 *
 * `conflicts` has the paths that both changed. There, `value` has the user's version.
 */
export function merged(base, mine, theirs) {
  const conflicts = [];

  function merge(base, mine, theirs, path) {
    if (isSame(mine, base)) return theirs;
    if (isSame(theirs, base) || isSame(mine, theirs)) return mine;
    if (!isObject(mine) || !isObject(theirs)) {
      conflicts.push(path.join(".") || "the whole state");
      return mine;
    }
    const keys = new Set([...Object.keys(theirs), ...Object.keys(mine)]);
    const entries = [...keys].map((key) => [key, merge(at(base, key), at(mine, key), at(theirs, key), [...path, key])]);
    return Object.fromEntries(entries.filter(([, value]) => value !== undefined));
  }

  return { value: merge(base, mine, theirs, []), conflicts };
}

const isSame = (one, other) => JSON.stringify(one) === JSON.stringify(other);
const isObject = (value) => JSON.stringify(value)?.startsWith("{");
const at = (node, key) => (node && Object.hasOwn(node, key) ? node[key] : undefined);
