// What one span was given and what it gave. All of it is shown as text, exactly as it is stored.
import { Button } from "../ui/controls.js";
import { pretty } from "../ui/format.js";
import { Icon } from "../ui/icons.js";
import { html, useState } from "../view.js";
import { capitalized, count, dollars, tokensOf } from "./format.js";
import { InSteps, save } from "./parts.js";
import { useRead } from "./reading.js";

/** Its children are drawn only while it is open: a trace can hold thousands of messages, and each read is audited. */
export function Fold({ kind = "", summary, startsOpen = false, children }) {
  const [isOpen, setOpen] = useState(startsOpen);
  return html`
    <details class="fold ${kind}" open=${isOpen} onToggle=${(event) => setOpen(event.target.open)}>
      <summary>
        <${Icon} name="chevron" />
        ${summary}
      </summary>
      ${isOpen && children}
    </details>
  `;
}

/** An entry for a `dl.facts`. */
export function fact(name, value) {
  return html`
    <div>
      <dt>${name}</dt>
      <dd>${value}</dd>
    </div>
  `;
}

/** A caller who may not read usage is given no `cost`. */
export function UsageFacts({ usage }) {
  if (!tokensOf(usage)) return null;
  const about = usage.estimated ? "about " : "";
  const facts = {
    "Tokens in": about + count(usage.inputTokens),
    Cached: usage.cachedInputTokens && count(usage.cachedInputTokens),
    "Tokens out": about + count(usage.outputTokens),
    Reasoning: usage.reasoningTokens && count(usage.reasoningTokens),
    Cost: usage.cost === null ? "No price" : usage.cost && dollars(usage.cost),
  };
  return Object.entries(facts).map(([name, value]) => Boolean(value) && fact(name, value));
}

/** `run` is its run's path, and `number` its place in that run's trace. */
export function SpanDetails({ admin, run, span, number }) {
  const { error, usage, output, call, result } = span;
  const hasPrompt = span.kind === "model";
  const isBare = !(error || hasPrompt || call || result || tokensOf(usage));
  return html`
    <div class="span-details">
      ${error && html`<p class="problem">It raised ${error}.</p>`}
      <dl class="facts"><${UsageFacts} usage=${usage} /></dl>
      ${hasPrompt && html`<${Prompt} admin=${admin} run=${run} number=${number} />`}
      ${output.length > 0 && html`
        <h4>Answer</h4>
        ${output.map(message)}
      `}
      ${call && html`
        <h4>Arguments</h4>
        <pre>${pretty(call.arguments)}</pre>
      `}
      ${result && html`
        <h4>${result.isError ? "Error" : "Result"}</h4>
        <${Text}>${result.content}<//>
      `}
      ${isBare && html`<p class="hint">Only its times are stored.</p>`}
    </div>
  `;
}

function Prompt({ admin, run, number }) {
  const { value: prompt, error } = useRead(admin, `${run}/prompt`, { span: number });
  if (!prompt) {
    return html`<p class=${error ? "problem" : "hint"} role="status">${error?.message ?? "Loading the prompt…"}</p>`;
  }
  const { instructions, messages, tools, options, isExact } = prompt;
  const download = () => save(new Blob([pretty(prompt)], { type: "application/json" }), "prompt.json");
  return html`
    <h4>Prompt</h4>
    ${!isExact && html`
      <p class="inexact">Not exact: text that middleware replaced or stopped, and recalled memory, is not kept.</p>
    `}
    ${instructions && html`
      <div class="prompt-message">
        <h5>Instructions</h5>
        <${Text}>${instructions}<//>
      </div>
    `}
    <${InSteps} items=${messages} step=${20} fromEnd>${(shown) => shown.map(message)}<//>
    ${
      tools.length > 0 &&
      html`<${Fold} summary="Tools: ${tools.map((tool) => tool.name).join(", ")}"><pre>${pretty(tools)}</pre><//>`
    }
    ${Object.keys(options).length > 0 && html`<${Fold} summary="Options"><pre>${pretty(options)}</pre><//>`}
    <${Button} onClick=${download}>Download the prompt<//>
  `;
}

function message({ role, text, calls, results, attachments }) {
  return html`
    <div class="prompt-message">
      <h5>${capitalized(role)}</h5>
      ${text && html`<${Text}>${text}<//>`}
      ${calls.map((call) => html`<${Text}>${call.name} ${JSON.stringify(call.arguments)}<//>`)}
      ${results.map((result) => html`<${Text}>${result.content}<//>`)}
      ${attachments.map(
        (each) => html`<p class="hint">Attached: <bdi>${each.name ?? each.mediaType ?? each.kind}</bdi></p>`,
      )}
    </div>
  `;
}

function Text({ children }) {
  return html`<pre dir="auto">${children}</pre>`;
}
