// The part of JSON Patch that the host writes: add, replace and remove.
import { parseJson } from "./api.js";

/** A changed copy of `document`. */
export function patched(document, operations) {
  const copy = parseJson(JSON.stringify(document));
  for (const { op, path, value } of operations) {
    const keys = path
      .split("/")
      .slice(1)
      .map((key) => key.replaceAll("~1", "/").replaceAll("~0", "~"));
    const last = keys.pop();
    const parent = keys.reduce((node, key) => (Object.hasOwn(node, key) ? node[key] : {}), copy);
    if (Array.isArray(parent)) parent.splice(Number(last), op === "add" ? 0 : 1, ...(op === "remove" ? [] : [value]));
    else if (op === "remove") delete parent[last];
    else parent[last] = value;
  }
  return copy;
}
