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

/** The time of day if it was today, and otherwise the date. */
export function shortTime(iso) {
  const date = new Date(iso);
  const isToday = date.toDateString() === new Date().toDateString();
  return date.toLocaleString([], isToday ? { timeStyle: "short" } : { month: "short", day: "numeric" });
}
