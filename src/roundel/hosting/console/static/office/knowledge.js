// The documents that agents search: listing, adding and removing them, and trying a search.
import { Button, Dialog, Empty, IconButton, Problem } from "../ui/controls.js";
import { shortTime } from "../ui/format.js";
import { html, useState } from "../view.js";
import { path } from "./admin.js";
import { count, moment } from "./format.js";
import { FilterField, Paged, Pending, Table, useKeptFocus } from "./parts.js";
import { useAction, usePages, useRead } from "./reading.js";
import { Upload } from "./upload.js";

export function Knowledge({ admin }) {
  const read = useRead(admin, "/knowledge", { tenant: admin.tenant });
  const [name, setName] = useState(null);
  const [user, setUser] = useState("");
  if (!read.value) return html`<${Pending} ...${read} />`;
  const bases = read.value.items;
  const base = bases.find((each) => each.name === name) ?? bases[0];
  if (!base) {
    return html`<${Empty} title="No knowledge to manage" hint="The host declares it with host.knowledge(…)." />`;
  }

  const isPerUser = base.per === "user";
  const owner = { tenant: admin.tenant, user: isPerUser ? user : null };
  const baseUrl = path`/knowledge/${base.name}`;
  const documents = html`<${Documents} key="${baseUrl} ${owner.user}" admin=${admin} base=${baseUrl} owner=${owner} />`;
  return html`
    <div class="sheet">
      <div class="toolbar">
        <select aria-label="Knowledge" value=${base.name} onChange=${(event) => setName(event.target.value)}>
          ${bases.map((each) => html`<option value=${each.name}>${each.name}</option>`)}
        </select>
        ${isPerUser && html`<${FilterField} label="User" value=${user} onChange=${setUser} />`}
        <p class="hint">${readersOf(base, admin)}</p>
      </div>
      ${isPerUser && !user ? html`<p class="hint quiet">Name a user to see their documents.</p>` : documents}
    </div>
  `;
}

function readersOf({ per }, admin) {
  if (per === "all") return "Every tenant's users find these documents.";
  const tenant = admin.tenant ?? admin.caller.tenant;
  const whose = tenant ? ` of ${tenant}` : "";
  return per === "user" ? `Each user${whose} has their own documents.` : `All users${whose} find these documents.`;
}

function Documents({ admin, base, owner }) {
  const pages = usePages(admin, `${base}/documents`, owner);
  const [removing, setRemoving] = useState(null);
  const [changes, setChanges] = useState(0);
  const card = useKeptFocus();

  function changed() {
    pages.refresh();
    setChanges((number) => number + 1);
  }

  const columns = [
    {
      title: "Document",
      cell: (each) => html`
        <bdi>${each.title ?? each.id}</bdi>${each.title && html`<bdi class="hint">${each.id}</bdi>`}
      `,
    },
    { title: "Passages", isNumber: true, cell: (each) => count(each.passages) },
    {
      title: "Added",
      isNumber: true,
      cell: (each) => html`
        <time datetime=${each.addedAt} title=${moment(each.addedAt)}>${shortTime(each.addedAt)}</time>
      `,
    },
    {
      title: html`<span class="unseen">Remove</span>`,
      isNumber: true,
      cell: (each) => html`
        <${IconButton} icon="trash" label="Remove ${each.id}" onClick=${() => setRemoving(each.id)} />
      `,
    },
  ];
  const remove = () => admin.delete(base + path`/documents/${removing}`, owner).then(changed);
  return html`
    <${TrySearch} admin=${admin} base=${base} owner=${owner} version=${changes} />
    <section class="sheet-card" ref=${card} tabindex="-1">
      <${Upload} add=${(body) => admin.post(`${base}/documents`, body, owner)} onAdded=${changed} />
      <${Paged} pages=${pages} none="There are no documents yet.">
        ${(rows) => html`<${Table} label="Documents" columns=${columns} rows=${rows} keyOf=${(each) => each.id} />`}
      <//>
    </section>
    ${removing && html`<${Removal} id=${removing} remove=${remove} onClose=${() => setRemoving(null)} />`}
  `;
}

function Removal({ id, remove, onClose }) {
  const action = useAction();
  return html`
    <${Dialog} title="Remove this document?" onClose=${onClose}>
      <p><bdi>${id}</bdi> is deleted for good, and no search will find it.</p>
      <${Problem}>${action.problem}<//>
      <div class="buttons">
        <${Button} onClick=${onClose}>Cancel<//>
        <${Button}
          kind="danger"
          aria-disabled=${action.isBusy}
          onClick=${() => action.run(() => remove().then(onClose))}
        >
          Remove
        <//>
      </div>
    <//>
  `;
}

function TrySearch({ admin, base, owner, version }) {
  const [query, setQuery] = useState("");
  return html`
    <section class="sheet-card">
      <${FilterField}
        label="Try a search"
        placeholder="Try a search: what would an agent find?"
        value=${query}
        onChange=${setQuery}
      />
      ${query && html`<${Hits} admin=${admin} base=${base} query=${{ ...owner, query }} version=${version} />`}
    </section>
  `;
}

function Hits({ admin, base, query, version }) {
  const read = useRead(admin, `${base}/search`, query, { version });
  if (!read.value) return html`<${Pending} ...${read} />`;
  if (!read.value.items.length) return html`<p class="hint" role="status">No passage matches.</p>`;
  const hit = ({ title, documentId, heading, page, text }) => html`
    <li>
      <strong><bdi>${title ?? documentId}</bdi></strong>
      <bdi class="hint">${[heading, page && `page ${page}`].filter(Boolean).join(" · ")}</bdi>
      <p dir="auto">${text}</p>
    </li>
  `;
  return html`<ol class="hits" aria-label="Passages, the best first">${read.value.items.map(hit)}</ol>`;
}
