// One tool call: its arguments, its progress, the subagent that it runs, and its result.
import { parseJson } from "../api.js";
import { mediaOf, textOf } from "../state/transcript.js";
import { inTrueOrder, pretty } from "../ui/format.js";
import { Icon } from "../ui/icons.js";
import { html } from "../view.js";
import { Attachments, Download } from "./attachments.js";
import { useReading } from "./context.js";

const TONES = { Done: "good", Error: "bad", "Outcome unknown": "warn", Waiting: "warn" };

/** `Messages` draws a subagent's transcript. */
export function ToolCard({ call, transcript, isLive, Messages }) {
  const reading = useReading();
  const { api, fetchFile, conversation } = reading;
  const { id } = call;
  const { name, arguments: given } = call.function;
  // While it waits, its approval card shows the same call.
  if (conversation?.unanswered.some(({ toolCallId }) => toolCallId === id)) return null;
  const result = resultOf(id, transcript);
  const status = result ? statusOfResult(result) : statusWithoutResult(id, isLive, reading);
  const hasOutcome = result && status !== "Waiting";
  // A move to another branch withdraws a request to staff, and leaves the call's interim result as it was.
  const badge = result && !hasOutcome && conversation?.notAwaited.has(id) ? "No longer waiting" : status;
  const words = hasOutcome ? textOf(result.content) : conversation?.progress.get(id);
  // Data says little on one line, and what was asked for says more.
  const gist = words && !/^\s*[[{]/.test(words) ? words : inOneLine(given);
  const subagent = conversation?.subagents.get(id);
  const rest = result?.metadata?.shortened?.url;
  return html`
    <details class="tool">
      <summary>
        <${Icon} name="tool" />
        <code>${name}</code>
        <span class="gist">${inTrueOrder(gist.slice(0, 200))}</span>
        <span class="badge ${TONES[badge] ?? ""}">
          ${status === "Running" && html`<span class="spinner" />`}${badge}
        </span>
        <${Icon} name="chevron" />
      </summary>
      <div class="tool-body">
        <h4>Arguments</h4>
        <pre>${inTrueOrder(pretty(given))}</pre>
        ${
          subagent &&
          html`
            <h4>Agent ${subagent.name}</h4>
            <${Messages}
              transcript=${subagent.transcript}
              api=${api}
              fetchFile=${fetchFile}
              isLive=${status === "Running"}
            />
          `
        }
        ${
          hasOutcome &&
          html`
            <h4>Result</h4>
            <pre>${pretty(textOf(result.content))}</pre>
            <${Attachments} parts=${mediaOf(result.content)}>
              ${rest && html`<${Download} reference=${rest} text="Whole result" filename="result.txt" />`}
            <//>
          `
        }
      </div>
    </details>
  `;
}

/** Arguments that are still coming are not JSON yet, and are shown as they are. */
function inOneLine(json) {
  try {
    const entries = Object.entries(parseJson(json));
    return entries.map(([name, value]) => `${name}: ${JSON.stringify(value)}`).join(", ");
  } catch {
    return json;
  }
}

/** The outcome of a call that waited for others takes the place of what the model was told meanwhile. */
function resultOf(id, { results, lateResults }) {
  const late = lateResults.get(id);
  return late ? { content: String(late.error ?? late.result), error: "error" in late } : results.get(id);
}

/** The host's own words for the model. A tool's failure cannot pass for them, since that begins with "Error:". */
function statusOfResult({ content, error }) {
  const text = textOf(content);
  if (!error) return text.startsWith("This call is waiting.") ? "Waiting" : "Done";
  if (/^The call was not run: (the user|a member of staff) refused it/.test(text)) return "Refused";
  if (text.startsWith("The call was not run")) return "Not run";
  return /^(The call|No result)[^:]*: outcome unknown/.test(text) ? "Outcome unknown" : "Error";
}

function statusWithoutResult(id, isLive, { conversation, isPaused }) {
  if (isPaused) return "Waiting";
  const isBeingAnswered = conversation?.interrupts.some(({ toolCallId }) => toolCallId === id);
  if (conversation?.unanswered.length && !isBeingAnswered) return "Waiting";
  return isLive ? "Running" : "No result";
}
