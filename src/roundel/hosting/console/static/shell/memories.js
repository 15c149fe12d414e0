// What the agents remember of the user, who can have any of it forgotten.
import { Button, Dialog, Empty, IconButton, Loading, Problem } from "../ui/controls.js";
import { html, useEffect, useRef, useState } from "../view.js";

/** A screen, like those of the staff. */
export const MEMORIES = { id: "memory", label: "Memory", View: Memories };

function Memories({ api, listing }) {
  const [facts, setFacts] = useState(null);
  const [problem, setProblem] = useState(null);
  const [isConfirming, setConfirming] = useState(false);
  const heading = useRef();

  async function load() {
    try {
      const found = await api.get(listing.memory);
      setFacts(found.facts);
      setProblem(null);
    } catch (error) {
      setProblem(error.message);
    }
  }

  async function forget(url) {
    setConfirming(false);
    try {
      await api.request("DELETE", url);
    } catch (error) {
      return setProblem(`That was not forgotten. ${error.message}`);
    }
    heading.current?.focus();
    await load();
  }

  useEffect(() => void load(), []);
  if (!facts && !problem) return html`<${Loading}>Loading…<//>`;
  if (!facts) {
    return html`
      <${Empty} title="Your memory did not load" hint=${problem}><${Button} onClick=${load}>Try again<//><//>
    `;
  }

  const row = ({ id, text, origins }) => html`
    <li key=${id}>
      <div>
        <p dir="auto">${text}</p>
        <p class="hint">${originOf(origins.at(-1))}</p>
      </div>
      <${IconButton}
        icon="trash"
        label="Forget: ${text}"
        onClick=${() => forget(`${listing.memory}/${encodeURIComponent(id)}`)}
      />
    </li>
  `;
  return html`
    <div class="memories">
      <h2 ref=${heading} tabindex="-1">What is remembered about you</h2>
      <p class="hint">
        Agents use these facts in your later conversations. Forgetting one does not change the conversation in which it
        was said.
      </p>
      <${Problem}>${problem}<//>
      ${
        facts.length > 0
          ? html`
              <ul>
                ${facts.map(row)}
              </ul>
              <div class="buttons"><${Button} onClick=${() => setConfirming(true)}>Forget everything<//></div>
            `
          : html`<p class="nothing">Nothing is remembered about you.</p>`
      }
      ${
        isConfirming &&
        html`
          <${Dialog} title="Forget everything?" onClose=${() => setConfirming(false)}>
            <p>All that is remembered about you will be gone for good.</p>
            <div class="buttons">
              <${Button} onClick=${() => setConfirming(false)}>Cancel<//>
              <${Button} kind="danger" onClick=${() => forget(listing.memory)}>Forget<//>
            </div>
          <//>
        `
      }
    </div>
  `;
}

function originOf(origin) {
  if (!origin) return "";
  const day = new Date(origin.at).toLocaleDateString([], { dateStyle: "medium" });
  return origin.agent ? `Learnt by ${origin.agent} on ${day}` : `Added on ${day}`;
}
