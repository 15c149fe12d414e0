// A question's JSON Schema as the fields of a form, and what is typed in them as its answer.
import { parseJson } from "../api.js";

const DATE_INPUTS = { date: "date", "date-time": "datetime-local", time: "time" };
const INTEGER = /^[-+]?\d+$/;
const NUMBER = /^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$/i;
const BOUNDS = [
  ["minimum", "at least", (value, bound) => value >= bound],
  ["exclusiveMinimum", "more than", (value, bound) => value > bound],
  ["maximum", "at most", (value, bound) => value <= bound],
  ["exclusiveMaximum", "less than", (value, bound) => value < bound],
];

/**
 * The form for a schema. A field has a `path`, a `label`, its `schema`, and a `kind`: "group", "choice", "choices",
 * "text", "date", "number", "lines" or "json". What is typed in it is a string, or for "choices" a list of them.
 */
export function formOf(root) {
  // `around` has the properties of the groups that the field is in. A type that holds itself would never end.
  function fieldOf(given, names, isRequired, around) {
    const { schema, isNullable } = simplified(given, root);
    const label = names.length ? (given.title ?? labelOf(names.at(-1))) : "Your answer";
    const field = { path: JSON.stringify(names), name: names.at(-1), label, schema, isNullable };
    field.isRequired = isRequired && !isNullable;
    if (choicesOf(schema)) return { ...field, kind: "choice", choices: choicesOf(schema) };
    if (schema.type === "string") return { ...field, kind: DATE_INPUTS[schema.format] ? "date" : "text" };
    if (isNumeric(schema)) return { ...field, kind: "number" };
    if (schema.properties && !around.includes(schema.properties)) {
      const required = schema.required ?? [];
      const entries = Object.entries(schema.properties);
      const inside = [...around, schema.properties];
      const fields = entries.map(([name, each]) => fieldOf(each, [...names, name], required.includes(name), inside));
      return { ...field, kind: "group", fields };
    }
    const item = schema.type === "array" && schema.items && simplified(schema.items, root).schema;
    if (item && choicesOf(item)) return { ...field, kind: "choices", choices: choicesOf(item) };
    if (item && (item.type === "string" || isNumeric(item))) return { ...field, kind: "lines", item };
    return { ...field, kind: "json" };
  }

  return fieldOf(root, [], true, []);
}

/** Without references, and without the null of an optional value. */
function simplified(given, root) {
  const { $ref, anyOf, ...own } = given === true ? {} : given;
  if ($ref) {
    const target = root.$defs?.[$ref.split("/").at(-1)] ?? {};
    return { schema: { ...target, ...own }, isNullable: false };
  }
  if (!anyOf) return { schema: own, isNullable: false };
  const kinds = anyOf.filter((each) => each.type !== "null");
  const isNullable = kinds.length < anyOf.length;
  if (kinds.length === 1) return { schema: { ...simplified(kinds[0], root).schema, ...own }, isNullable };
  // A Decimal is a number or a string of digits, and only the string keeps them all.
  const isDecimal = kinds.length === 2 && kinds[0].type === "number" && kinds[1].type === "string" && kinds[1].pattern;
  return { schema: isDecimal ? { ...kinds[0], ...own, isDecimal: true } : own, isNullable };
}

const isNumeric = (schema) => schema.type === "integer" || schema.type === "number";
const plain = (value) => (typeof value === "string" ? value : JSON.stringify(value));

export function labelOf(name) {
  const words = name.replaceAll("_", " ");
  return words.charAt(0).toUpperCase() + words.slice(1);
}

/** `{json, label}` for each value that may be chosen. */
function choicesOf(schema) {
  if (schema.type === "boolean") {
    return [
      { json: "true", label: "Yes" },
      { json: "false", label: "No" },
    ];
  }
  const values = "const" in schema ? [schema.const] : schema.enum;
  return values?.map((value) => ({ json: JSON.stringify(value), label: plain(value) }));
}

export const dateInputOf = (field) => DATE_INPUTS[field.schema.format];

/** What the field holds: what was typed, or else its default. */
export function typedIn(field, typed) {
  if (Object.hasOwn(typed, field.path)) return typed[field.path];
  const value = field.schema.default ?? null;
  if (field.kind === "choices") return (value ?? []).map((each) => JSON.stringify(each));
  if (value === null) return "";
  if (field.kind === "lines") return value.map(plain).join("\n");
  if (field.schema.format === "date-time") return localTime(value);
  return field.kind === "choice" || field.kind === "json" ? JSON.stringify(value) : plain(value);
}

function localTime(iso) {
  const date = new Date(iso);
  if (Number.isNaN(date.getTime())) return "";
  return new Date(date - date.getTimezoneOffset() * 60_000).toISOString().slice(0, 16);
}

/** The field's rules, in words. */
export function rulesOf({ kind, schema }) {
  const rules = BOUNDS.filter(([name]) => name in schema).map(([name, words]) => `${words} ${plain(schema[name])}`);
  if (schema.minLength > 1) rules.push(`at least ${schema.minLength} characters`);
  if (schema.maxLength) rules.push(`at most ${schema.maxLength} characters`);
  if (schema.minItems) rules.push(`at least ${schema.minItems}`);
  if (schema.maxItems) rules.push(`at most ${schema.maxItems}`);
  if (kind === "lines") rules.unshift("one on each line");
  if (kind === "json") rules.unshift("written as JSON");
  return rules.length ? `${labelOf(rules.join(", "))}.` : "";
}

class Mistake extends Error {}

/** `{value, mistakes}`, with what is wrong by each field's path. The host checks the rest. */
export function answerOf(form, typed) {
  const mistakes = new Map();

  function read(field) {
    if (field.kind !== "group") return readOne(field);
    if (!field.isRequired && isUntouched(field)) return leftBlank(field);
    const entries = field.fields.map((each) => [each.name, read(each)]);
    return Object.fromEntries(entries.filter(([, value]) => value !== undefined));
  }

  function readOne(field) {
    try {
      return valueOf(field, typedIn(field, typed));
    } catch (error) {
      if (!(error instanceof Mistake)) throw error;
      mistakes.set(field.path, error.message);
    }
  }

  const isUntouched = (field) => (field.fields ? field.fields.every(isUntouched) : !typed[field.path]?.length);
  return { value: read(form), mistakes };
}

/** Leaving a value out would bring back its default, which the user has just removed. */
const leftBlank = (field) => (field.isNullable ? null : undefined);

function valueOf(field, text) {
  const { kind, schema } = field;
  // A default that the schema does not show stands, unless the user gives something.
  const isOptionalList = (kind === "choices" || kind === "lines") && !field.isRequired && !("default" in schema);
  if (isOptionalList && !text.length) return leftBlank(field);
  if (kind === "choices") return counted(schema, text.map(parseJson));
  if (kind === "lines" && !(field.isNullable && !text.trim())) {
    const lines = text.split("\n").map((line) => line.trim());
    const items = lines.filter(Boolean).map((line) => (isNumeric(field.item) ? numberOf(field.item, line) : line));
    return counted(schema, items);
  }
  if (!text.trim()) {
    if (field.isNullable) return null;
    if (kind === "text" && !field.isRequired) return schema.default ? "" : undefined;
    if (field.isRequired || "default" in schema) throw new Mistake(kind === "choice" ? "Choose one." : "Fill this in.");
    return undefined;
  }
  if (kind === "number") return numberOf(schema, text.trim());
  if (kind === "text") return textOf(schema, text);
  if (kind === "date") return schema.format === "date-time" ? new Date(text).toISOString() : text;
  try {
    return parseJson(text);
  } catch {
    throw new Mistake("This is not valid JSON.");
  }
}

function numberOf(schema, text) {
  const isWhole = schema.type === "integer";
  if (!(isWhole ? INTEGER : NUMBER).test(text)) {
    throw new Mistake(isWhole ? "Give a whole number." : "Give a number, such as 12.5.");
  }
  const number = isWhole ? BigInt(text) : Number(text);
  for (const [name, words, holds] of BOUNDS) {
    const bound = name in schema ? plain(schema[name]) : null;
    const exact = INTEGER.test(bound) ? BigInt(bound) : Number(bound);
    if (bound !== null && !holds(number, exact)) throw new Mistake(`This must be ${words} ${bound}.`);
  }
  if (schema.isDecimal) return text;
  if (!isWhole && !Number.isFinite(number)) throw new Mistake("This number is too large.");
  return isWhole ? parseJson(String(number)) : number;
}

function textOf({ minLength = 0, maxLength = Infinity }, text) {
  const { length } = [...text];
  if (length < minLength) throw new Mistake(`This needs at least ${minLength} characters.`);
  if (length > maxLength) throw new Mistake(`This has ${length} characters, and ${maxLength} are allowed.`);
  return text;
}

function counted({ minItems = 0, maxItems = Infinity }, items) {
  if (items.length < minItems) throw new Mistake(`Give at least ${minItems}.`);
  if (items.length > maxItems) throw new Mistake(`Give at most ${maxItems}.`);
  return items;
}
