// The audit log: who did what with whose data.
import { go } from "../state/address.js";
import { Problem } from "../ui/controls.js";
import { html, useState } from "../view.js";
import { moment } from "./format.js";
import { FilterField, Paged, Table } from "./parts.js";
import { useAction, usePages } from "./reading.js";

const ACTIONS = {
  approve: "Approved",
  refuse: "Refused",
  take_over: "Took over",
  say: "Replied",
  hand_back: "Handed back",
  read: "Read",
  watch: "Followed live",
  trace: "Read a trace",
  export: "Exported",
  delete: "Deleted",
  erase: "Erased",
};

export function Audit({ admin }) {
  const [user, setUser] = useState("");
  const pages = usePages(admin, "/audit", { user: user || null });
  const action = useAction();

  async function open(entry) {
    const query = { tenant: entry.tenant ?? "", user: entry.user, agent: entry.agent, thread: entry.thread };
    const { items } = await admin.get("/threads", query);
    if (!items.length) throw new Error("That conversation no longer exists.");
    go({ office: "conversations", key: items[0].key });
  }

  const person = (named, otherwise) =>
    named ? html`<bdi>${admin.nameOf(named)}</bdi>` : html`<span class="hint">${otherwise}</span>`;
  const link = (entry) => html`
    <button type="button" class="link" onClick=${() => action.run(() => open(entry))}>
      <bdi>${entry.thread}</bdi>
    </button>
  `;
  const columns = [
    {
      title: "When",
      cell: (entry) => html`<time datetime=${entry.at}>${moment(entry.at)}</time>`,
    },
    { title: "Who", cell: (entry) => person(entry.by, "The application, or erased") },
    {
      title: "Did",
      cell: (entry) => html`<span title=${entry.subject}>${ACTIONS[entry.action] ?? entry.action}</span>`,
    },
    {
      title: "Whose data",
      cell: (entry) => person(entry.user && entry, entry.subject === "tenant" ? "The whole tenant" : "Erased"),
    },
    {
      title: "Agent",
      cell: (entry) => html`<bdi>${entry.agent}</bdi>`,
    },
    { title: "Conversation", cell: (entry) => entry.thread && link(entry) },
  ];
  const keyOf = (entry) => JSON.stringify(entry);
  return html`
    <div class="sheet">
      <div class="toolbar">
        <p class="hint">Decisions, take-overs, reads, exports and erasures. It never holds a conversation's text.</p>
        <${FilterField} label="Whose data" value=${user} onChange=${setUser} />
      </div>
      <${Problem}>${action.problem}<//>
      <${Paged} pages=${pages} none="Nothing has been recorded.">
        ${(entries) => html`<${Table} label="Audit log" columns=${columns} rows=${entries} keyOf=${keyOf} />`}
      <//>
    </div>
  `;
}
