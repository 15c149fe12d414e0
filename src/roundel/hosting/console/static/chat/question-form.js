// The form for a question's JSON Schema.
import { answerOf, dateInputOf, formOf, rulesOf, typedIn } from "../state/schema.js";
import { Button, submitOnEnter, submitted, unlessDoubleClick } from "../ui/controls.js";
import { html, useId, useLayoutEffect, useMemo, useRef, useState } from "../view.js";

const MOST_RADIOS = 4;

export function QuestionForm({ schema, typed, onType, onAnswer, disabled }) {
  const form = useMemo(() => formOf(schema), [schema]);
  const element = useRef();
  // Mistakes are shown from the first try on, and go as they are mended.
  const [failedTries, setFailedTries] = useState(0);
  const { value, mistakes } = answerOf(form, typed);
  useLayoutEffect(() => void element.current.querySelector("[aria-invalid=true]")?.focus(), [failedTries]);
  const answer = () => (mistakes.size ? setFailedTries(failedTries + 1) : onAnswer("resolved", value));
  const entry = { typed, onType, mistakes: failedTries ? mistakes : new Map() };
  const field = (each) => html`<${Field} key=${each.path} field=${each} entry=${entry} />`;
  return html`
    <form ref=${element} onSubmit=${submitted(answer)}>
      ${(form.fields ?? [form]).map(field)}
      <div class="buttons">
        <${Button} aria-disabled=${disabled} onClick=${unlessDoubleClick(() => onAnswer("cancelled"))}>Decline<//>
        <${Button} kind="primary" type="submit" aria-disabled=${disabled} onClick=${unlessDoubleClick()}>Answer<//>
      </div>
    </form>
  `;
}

function Field({ field, entry }) {
  const id = useId();
  const { kind, path, label, schema, isRequired } = field;
  const mistake = entry.mistakes.get(path);
  const mayBeBlank = field.isNullable || !(isRequired || "default" in schema);
  const title = html`
    ${label}${mayBeBlank && html`<span class="optional">${" (optional)"}</span>`}
  `;
  const help = html`
    <p class="hint" id="${id}-help" dir="auto">
      ${[schema.description, rulesOf(field)].filter(Boolean).join(" ") || null}
    </p>
  `;
  if (kind === "group") {
    const inner = field.fields.map((each) => html`<${Field} key=${each.path} field=${each} entry=${entry} />`);
    return html`
      <fieldset class="field group">
        <legend>${title}</legend>
        ${help}${inner}
      </fieldset>
    `;
  }
  const value = typedIn(field, entry.typed);
  const onChange = (next) => entry.onType({ ...entry.typed, [path]: next });
  const about = { "aria-describedby": `${id}-help ${id}-mistake`, "aria-invalid": Boolean(mistake) };
  const problem = html`<p class="problem" id="${id}-mistake">${mistake}</p>`;
  if (kind === "choices" || (kind === "choice" && field.choices.length <= MOST_RADIOS)) {
    const options = html`<${Options} ...${{ field, value, onChange, about, mayBeBlank }} name=${id} />`;
    return html`
      <fieldset class="field">
        <legend>${title}</legend>
        ${help}${options}${problem}
      </fieldset>
    `;
  }
  const control = controlOf(field, { id, value, onInput: ({ target }) => onChange(target.value), ...about });
  return html`
    <div class="field">
      <label for=${id}>${title}</label>
      ${help}${control}${problem}
    </div>
  `;
}

function controlOf(field, props) {
  switch (field.kind) {
    case "choice":
      return html`
        <select ...${props}>
          <option value="">Choose…</option>
          ${field.choices.map(({ json, label }) => html`<option value=${json}>${label}</option>`)}
        </select>
      `;
    case "date":
      return html`<input type=${dateInputOf(field)} ...${props} />`;
    case "number":
      // Not type=number: its arrows and its scroll wheel round what has many digits.
      return html`<input inputmode=${keypadFor(field.schema)} autocomplete="off" ...${props} />`;
    case "text":
      return html`<textarea rows="1" dir="auto" onKeyDown=${submitOnEnter} ...${props} />`;
    case "lines":
      return html`<textarea class="lines" rows="3" dir="auto" ...${props} />`;
    default:
      return html`<textarea class="json lines" rows="3" spellcheck=${false} ...${props} />`;
  }
}

/** A phone's keypad has no minus. */
function keypadFor({ type, minimum, exclusiveMinimum }) {
  const least = minimum ?? exclusiveMinimum;
  if (typeof least !== "number" || least < 0) return "text";
  return type === "integer" ? "numeric" : "decimal";
}

/** Radio buttons for one of a few, and check boxes for several. Nothing is chosen that is not the default. */
function Options({ field, name, value, onChange, about, mayBeBlank }) {
  const isSeveral = field.kind === "choices";
  const choices = mayBeBlank && !isSeveral ? [...field.choices, { json: "", label: "No answer" }] : field.choices;
  const isChosen = (json) => (isSeveral ? value.includes(json) : value === json);

  function choose(json) {
    if (!isSeveral) return onChange(json);
    onChange(isChosen(json) ? value.filter((each) => each !== json) : [...value, json]);
  }

  const option = ({ json, label }) => html`
    <label>
      <input
        type=${isSeveral ? "checkbox" : "radio"}
        name=${name}
        checked=${isChosen(json)}
        onChange=${() => choose(json)}
        ...${about}
      />
      <span dir="auto">${label}</span>
    </label>
  `;
  return html`<div class="options">${choices.map(option)}</div>`;
}
