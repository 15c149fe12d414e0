// The list of conversations, with its search.
import { go, linkTo } from "../state/address.js";
import { Button, Dialog, IconButton, Problem } from "../ui/controls.js";
import { shortTime } from "../ui/format.js";
import { Icon } from "../ui/icons.js";
import { html, useRef, useState, useStore } from "../view.js";

const titleOf = (thread) => thread.title || "Untitled";

export function Threads({ list, drafts, currentId }) {
  const { agent, threads, search, next, problem } = useStore(list);
  const [doomed, setDoomed] = useState(null);
  const searchField = useRef();
  const isListed = ({ id }) => threads.some((thread) => thread.id === id);
  const unsent = threads && !search ? drafts.unsent(agent).filter((each) => !isListed(each)) : [];

  function onDeleted(id) {
    setDoomed(null);
    drafts.of(agent, id).discard();
    if (id === currentId) go({ agent: agent.path });
    // The button that had the focus has gone with its row.
    else requestAnimationFrame(() => searchField.current?.focus());
  }

  const row = (thread) => html`
    <li key=${thread.id}>
      <a
        href=${linkTo({ agent: agent.path, thread: thread.id })}
        title=${titleOf(thread)}
        aria-current=${thread.id === currentId}
      >
        <span dir="auto">${titleOf(thread)}</span>
        <time datetime=${thread.updatedAt}>${thread.updatedAt ? shortTime(thread.updatedAt) : "Draft"}</time>
      </a>
      <${IconButton} icon="trash" label="Delete ${titleOf(thread)}" onClick=${() => setDoomed(thread)} />
    </li>
  `;
  const nothing = search.trim() ? "No conversation has these words." : "Your conversations will be kept here.";
  return html`
    <nav class="threads" aria-label="Conversations">
      <div class="search">
        <${Icon} name="search" />
        <input
          ref=${searchField}
          type="search"
          placeholder="Search"
          aria-label="Search your conversations"
          maxlength="200"
          value=${search}
          onInput=${(event) => list.setSearch(event.target.value)}
        />
      </div>
      <div class="list">
        <ul>
          ${[...unsent, ...(threads ?? [])].map(row)}
        </ul>
        <div class="list-footer">
          <${Problem}>${problem}<//>
          ${problem && html`<${Button} onClick=${() => list.reload()}>Reload the list<//>`}
          ${!problem && !threads && html`<p class="hint">Loading…</p>`}
          ${!problem && threads?.length === 0 && !unsent.length && html`<p class="hint" role="status">${nothing}</p>`}
          ${next && html`<${Button} onClick=${() => list.readOlder()}>Show older<//>`}
        </div>
      </div>
      ${
        doomed &&
        html`<${Deletion} list=${list} thread=${doomed} onDeleted=${onDeleted} onClose=${() => setDoomed(null)} />`
      }
    </nav>
  `;
}

function Deletion({ list, thread, onDeleted, onClose }) {
  const [problem, setProblem] = useState(null);

  async function remove() {
    try {
      await list.remove(thread.id);
      onDeleted(thread.id);
    } catch (error) {
      setProblem(error.message);
    }
  }

  return html`
    <${Dialog} title="Delete this conversation?" onClose=${onClose}>
      <p>
        “
        <bdi>${titleOf(thread)}</bdi>
        ” will be gone for good.
      </p>
      <${Problem}>${problem}<//>
      <div class="buttons">
        <${Button} onClick=${onClose}>Cancel<//>
        <${Button} kind="danger" onClick=${remove}>Delete<//>
      </div>
    <//>
  `;
}
