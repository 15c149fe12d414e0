// Figures as text for staff.

const COUNT = new Intl.NumberFormat();
const CENTS = new Intl.NumberFormat([], { style: "currency", currency: "USD" });
const FRACTIONS = new Intl.NumberFormat([], {
  style: "currency",
  currency: "USD",
  minimumSignificantDigits: 2,
  maximumSignificantDigits: 3,
});
const MOMENT = new Intl.DateTimeFormat([], { dateStyle: "medium", timeStyle: "medium" });

export const count = (number) => COUNT.format(number);
export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const moment = (iso) => MOMENT.format(new Date(iso));
export const capitalized = (word) => word[0].toUpperCase() + word.slice(1);
export const tokensOf = (usage) => usage.inputTokens + usage.outputTokens;

/** Of a decimal string. What is under a dime keeps three digits, so that no cost looks like none. */
export function dollars(amount) {
  const isSmall = Number(amount) > 0 && Number(amount) < 0.1;
  return (isSmall ? FRACTIONS : CENTS).format(amount);
}

/** Milliseconds from `startedAt` to `endedAt`. */
export const lengthOf = ({ startedAt, endedAt }) => Date.parse(endedAt) - Date.parse(startedAt);

export function duration(milliseconds) {
  if (milliseconds < 1) return "<1 ms";
  if (milliseconds < 1000) return `${milliseconds} ms`;
  if (milliseconds < 120_000) return `${(milliseconds / 1000).toFixed(milliseconds < 10_000 ? 2 : 1)} s`;
  return `${Math.round(milliseconds / 60_000)} min`;
}
