// The questions that the user was asked, and what they answered. A call's approval is shown by the call's own card.
import { asksAgain, partsOfQuestion } from "../state/questions.js";
import { formOf, labelOf } from "../state/schema.js";
import { Icon } from "../ui/icons.js";
import { html } from "../view.js";

/** Those that were asked after this message. An answer that was not valid gives way to the next. */
export function Answers({ conversation: { answered, interrupts, transcript }, after }) {
  const here = answered.filter((each) => each.after === after && !transcript.calls.has(each.toolCallId));
  const next = (index) => (index + 1 < here.length ? [here[index + 1]] : interrupts);
  const counted = here.filter((each, index) => !next(index).some((later) => asksAgain(later, each)));
  return counted.map(
    (answer) => html`
      <div class="exchange" key=${answer.id}>
        <p class="asked">
          <${Icon} name="question" />
          <span dir="auto">${partsOfQuestion(answer.message).question}</span>
        </p>
        <div class="given" dir="auto">${wordsOf(answer)}</div>
      </div>
    `,
  );
}

function wordsOf(answer) {
  if ("value" in answer) return valueInWords(answer.value, formOf(answer.schema));
  if (answer.approved) return "Approved";
  return answer.reason ? `Declined: ${answer.reason}` : "Declined";
}

/** `field` is the one of the form that the value was given in, if it had one of its own. */
function valueInWords(value, field) {
  if (value === null) return "No answer";
  if (typeof value === "boolean") return value ? "Yes" : "No";
  if (typeof value === "string") return value;
  if (Array.isArray(value)) return value.map((each) => valueInWords(each)).join(", ") || "None";
  const json = JSON.stringify(value);
  if (!json.startsWith("{")) return json;
  const lines = Object.entries(value).map(([name, each]) => {
    const inner = field?.fields?.find((one) => one.name === name);
    return `${inner?.label ?? labelOf(name)}: ${valueInWords(each, inner)}`;
  });
  return lines.join("\n");
}
