// The tenant's conversations, the one with the latest turn first.
import { linkTo } from "../state/address.js";
import { html, useState } from "../view.js";
import { Conversation } from "./conversation.js";
import { FilterField, Paged, Row, Split, Whose } from "./parts.js";
import { usePages } from "./reading.js";

const HERE = { office: "conversations" };

export function Conversations({ admin, address }) {
  const [search, setSearch] = useState("");
  const [user, setUser] = useState("");
  const pages = usePages(admin, "/threads", { search, user: user || null });
  const key = address.get("key");

  const row = (thread) => html`
    <${Row}
      key=${thread.key}
      href=${linkTo({ ...HERE, key: thread.key })}
      isOpen=${thread.key === key}
      title=${thread.title || "Untitled"}
      time=${thread.updatedAt}
    >
      <${Whose} admin=${admin} owner=${thread.owner} agent=${thread.agent} />
    <//>
  `;
  const open = key && html`<${Conversation} key=${key} admin=${admin} threadKey=${key} back=${linkTo(HERE)} />`;
  return html`
    <${Split} open=${open} hint="Choose a conversation to follow it live.">
      <div class="toolbar">
        <${FilterField} label="Search all conversations" placeholder="Search" value=${search} onChange=${setSearch} />
        <${FilterField} label="User" value=${user} onChange=${setUser} />
      </div>
      <div class="rows">
        <${Paged}
          pages=${pages}
          none=${search || user ? "No conversation matches." : "There are no conversations yet."}
        >
          ${(threads) => html`<ul>${threads.map(row)}</ul>`}
        <//>
      </div>
    <//>
  `;
}
