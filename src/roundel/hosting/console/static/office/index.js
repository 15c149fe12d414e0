// The back office: which screens a caller has, and the frame around each.
import { html, useStore } from "../view.js";
import { ALL_TENANTS, READ_THREADS, READ_USAGE, WRITE_KNOWLEDGE, adminOf } from "./admin.js";
import { Audit } from "./audit.js";
import { Conversations } from "./conversations.js";
import { Feedback } from "./feedback.js";
import { Inbox, InboxCount } from "./inbox.js";
import { Knowledge } from "./knowledge.js";
import { FilterField } from "./parts.js";
import { Runs } from "./runs.js";
import { ThreadRuns } from "./trace.js";
import { Usage } from "./usage.js";

for (const name of ["office.css", "trace.css", "usage.css"]) {
  const link = Object.assign(document.createElement("link"), {
    rel: "stylesheet",
    href: import.meta.resolve(`./${name}`),
  });
  document.head.append(link);
}

const INBOX = {
  id: "inbox",
  label: "Inbox",
  icon: "M3 11l2-6.5h10l2 6.5v4.5H3zM3 11h4l1 2h4l1-2h4",
  View: framed(Inbox, { hasTenants: false }),
  Count: ({ api, listing }) => html`<${InboxCount} admin=${adminOf(api, listing)} />`,
};
const BY_SCOPE = [
  {
    id: "conversations",
    label: "All conversations",
    icon: "M3.5 4.5h13v9h-7l-3.5 3v-3H3.5z",
    scope: READ_THREADS,
    View: framed(Conversations),
  },
  { id: "runs", label: "Runs", icon: "M3.5 5.5h7M7 10h9.5M5.5 14.5h6", scope: READ_THREADS, View: framed(Runs) },
  {
    id: "feedback",
    label: "Feedback",
    icon: "M10 3l2.1 4.5 4.9.6-3.6 3.4.9 4.9L10 14l-4.3 2.4.9-4.9L3 8.1l4.9-.6z",
    scope: READ_THREADS,
    View: framed(Feedback),
  },
  { id: "usage", label: "Usage", icon: "M5 16.5v-5M10 16.5v-13M15 16.5v-8.5", scope: READ_USAGE, View: framed(Usage) },
  {
    id: "knowledge",
    label: "Knowledge",
    icon: "M10 5.5c-1.5-1.3-4-1.5-7-1.2v10.5c3-.3 5.5 0 7 1.4 1.5-1.4 4-1.7 7-1.4V4.3c-3-.3-5.5-.1-7 1.2v10.7",
    scope: WRITE_KNOWLEDGE,
    View: framed(Knowledge),
  },
  {
    id: "audit",
    label: "Audit log",
    icon: "M5 3h10v14H5zM8 7h4M8 10h4M8 13h2",
    scope: READ_THREADS,
    View: framed(Audit),
  },
];

/** The screens that the caller's scopes allow. The admin API checks those again on each request. */
export function screens({ office }) {
  const allowed = BY_SCOPE.filter(({ scope }) => office.scopes.includes(scope));
  return office.hasInbox ? [INBOX, ...allowed] : allowed;
}

export function mayReadTraces({ office }) {
  return office.scopes.includes(READ_THREADS);
}

/** For the chat's inspector: the runs of one of the caller's own threads. */
export function TracePanel({ api, listing, agent, threadId, liveRunId }) {
  if (!threadId) return html`<p class="hint quiet">Each run's model calls, tools and steps will be shown here.</p>`;
  const admin = adminOf(api, listing);
  const thread = { id: threadId, agent: agent.id, owner: admin.caller };
  return html`<${ThreadRuns} key=${threadId} admin=${admin} thread=${thread} version=${liveRunId} />`;
}

function framed(Screen, { hasTenants = true } = {}) {
  return function Frame({ api, listing, address }) {
    const admin = useStore(adminOf(api, listing));
    return html`
      <div class="office">
        ${hasTenants && admin.may(ALL_TENANTS) && html`<${TenantBar} admin=${admin} />`}
        <${Screen} key=${admin.tenant} admin=${admin} address=${address} />
      </div>
    `;
  };
}

function TenantBar({ admin }) {
  const choose = (name) => admin.set({ tenant: name });
  return html`
    <div class="tenant-bar">
      <${FilterField} label="Tenant" placeholder="All tenants" value=${admin.tenant} onChange=${choose} />
    </div>
  `;
}
