// The inbox: approvals and requests for a person, open or decided.
import { go, linkTo } from "../state/address.js";
import { html, useMemo } from "../view.js";
import { InboxEntry, OutcomeBadge, titleOf } from "./inbox-entry.js";
import { Choice, Paged, Row, Split, Whose } from "./parts.js";
import { useViewed } from "./reading.js";

const STATUSES = { open: "Waiting", decided: "Decided" };
const NO_APPROVALS = { open: "Nothing waits for your decision.", decided: "Nothing has been decided yet." };
const NO_REQUESTS = {
  open: "Nobody is asking for a person.",
  decided: "None was dismissed. Take-overs are in the audit log.",
};

export function Inbox({ admin, address }) {
  const status = address.get("status") === "decided" ? "decided" : "open";
  const id = address.get("id");
  const inbox = useMemo(() => (status === "open" ? admin.waiting : admin.inbox(status)), [admin, status]);
  const approvals = useViewed(inbox.approvals);
  const requests = useViewed(inbox.requests);
  const here = { office: "inbox", status };

  const rows = (entries) => html`<ul>${entries.map(row)}</ul>`;
  const row = (entry) => html`
    <${Row}
      key=${entry.id}
      href=${linkTo({ ...here, id: entry.id })}
      isOpen=${entry.id === id}
      title=${titleOf(entry)}
      time=${entry.decided?.at ?? entry.askedAt}
    >
      <${Whose} admin=${admin} owner=${entry.owner} agent=${entry.agent} />
      ${entry.decided && html`<${OutcomeBadge} entry=${entry} />`}
    <//>
  `;
  const refresh = () => {
    approvals.refresh();
    requests?.refresh();
  };
  const open = id && html`<${InboxEntry} key=${id} admin=${admin} id=${id} back=${linkTo(here)} onChange=${refresh} />`;
  return html`
    <${Split} open=${open} hint="Choose an entry to see it with its conversation.">
      <div class="toolbar">
        <${Choice}
          label="Status"
          options=${STATUSES}
          value=${status}
          onChange=${(each) => go({ ...here, status: each })}
        />
      </div>
      <div class="rows">
        ${requests && html`
          <h2>Requests for a person</h2>
          <${Paged} pages=${requests} none=${NO_REQUESTS[status]}>${rows}<//>
        `}
        <h2>Approvals</h2>
        <${Paged} pages=${approvals} none=${NO_APPROVALS[status]}>${rows}<//>
      </div>
    <//>
  `;
}

export function InboxCount({ admin }) {
  const lists = [useViewed(admin.waiting.approvals), useViewed(admin.waiting.requests)];
  const total = lists.flatMap((pages) => pages?.items ?? []).length;
  const hasMore = lists.some((pages) => pages?.next);
  if (!total) return null;
  return html`<span class="badge inbox-count" title="Waiting for you">${total}${hasMore && "+"}</span>`;
}
