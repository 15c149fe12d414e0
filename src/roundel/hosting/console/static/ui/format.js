// Values as text for people.

/** JSON with indentation. A string is taken for JSON text, and is left as it is if that would change a number. */
export function pretty(value) {
  if (typeof value !== "string") return JSON.stringify(value, null, 2);
  try {
    return /\d{16}/.test(value) ? value : JSON.stringify(JSON.parse(value), null, 2);
  } catch {
    return value;
  }
}

/** Spells out the characters that reorder text, so that whoever decides on "4321" is not shown "1234". */
export function inTrueOrder(text) {
  const spelled = (mark) => `<U+${mark.charCodeAt(0).toString(16).toUpperCase()}>`;
  return text.replace(/[\u202a-\u202e\u2066-\u2069]/g, spelled);
}

/** The time of day if it was today, and otherwise the date. */
export function shortTime(iso) {
  const date = new Date(iso);
  const isToday = date.toDateString() === new Date().toDateString();
  return date.toLocaleString([], isToday ? { timeStyle: "short" } : { month: "short", day: "numeric" });
}
