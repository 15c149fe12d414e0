// Chooses the agent. It is a menu, since a select would choose each agent that an arrow key passes.
import { go } from "../state/address.js";
import { Icon } from "../ui/icons.js";
import { html, useEvent, useLayoutEffect, useRef, useState } from "../view.js";

const STEPS = { ArrowDown: 1, ArrowUp: -1 };

export function AgentPicker({ agents, current }) {
  const [isOpen, setOpen] = useState(false);
  const picker = useRef();
  const button = useRef();
  const items = () => [...picker.current.querySelectorAll("[role=menuitemradio]")];
  useLayoutEffect(() => void items()[agents.indexOf(current)]?.focus(), [isOpen]);
  useEvent(document, "pointerdown", ({ target }) => picker.current.contains(target) || setOpen(false));

  function close() {
    setOpen(false);
    button.current.focus();
  }

  function choose(agent) {
    close();
    if (agent !== current) go({ agent: agent.path });
  }

  function onKeyDown(event) {
    const step = STEPS[event.key];
    if (step) {
      event.preventDefault();
      setOpen(true);
      const place = items().indexOf(event.target) + step;
      items()
        .at(place % agents.length)
        ?.focus();
    } else if (isOpen && (event.key === "Escape" || event.key === "Tab")) {
      event.preventDefault();
      close();
    }
  }

  function nameOf({ name, path }) {
    const isShared = agents.filter((each) => each.name === name).length > 1;
    return isShared ? `${name} (${path})` : name;
  }

  const item = (agent) => html`
    <button
      type="button"
      role="menuitemradio"
      tabindex="-1"
      aria-checked=${agent === current}
      onClick=${() => choose(agent)}
    >
      <strong>${nameOf(agent)}</strong>
      <span class="hint">${agent.description}</span>
    </button>
  `;
  return html`
    <div class="picker" ref=${picker} onKeyDown=${onKeyDown}>
      <button
        type="button"
        class="button"
        ref=${button}
        aria-label="Agent: ${nameOf(current)}"
        aria-haspopup="menu"
        aria-expanded=${isOpen}
        onClick=${() => setOpen(!isOpen)}
      >
        <span class="hint">Agent</span>
        <span class="name">${nameOf(current)}</span>
        <${Icon} name="chevron" />
      </button>
      ${isOpen && html`<div role="menu" aria-label="Agents">${agents.map(item)}</div>`}
    </div>
  `;
}
