// The tenant's runs, each with its stored trace.
import { go, linkTo } from "../state/address.js";
import { Fragment, html, useState } from "../view.js";
import { counted, duration, lengthOf, tokensOf } from "./format.js";
import { Choice, FilterField, OpenHeader, Paged, Row, Split, Whose } from "./parts.js";
import { usePages } from "./reading.js";
import { StatusBadge, Trace } from "./trace.js";

const STATUSES = { "": "All", failed: "Failed", running: "Running" };

export function Runs({ admin, address }) {
  const status = Object.hasOwn(STATUSES, address.get("status")) ? address.get("status") : "";
  const [user, setUser] = useState("");
  const pages = usePages(admin, "/runs", { status: status || null, user: user || null });
  const here = { office: "runs", status };
  const key = address.get("key");
  const id = address.get("run");
  const isOpen = (run) => run.threadKey === key && run.id === id;

  const row = (run) => html`
    <${Row}
      key="${run.threadKey} ${run.id}"
      href=${linkTo({ ...here, key: run.threadKey, run: run.id })}
      isOpen=${isOpen(run)}
      title=${html`<${Whose} admin=${admin} owner=${run.owner} agent=${run.agent} />`}
      time=${run.startedAt}
    >
      <span>${gistOf(run)}</span>
      <${StatusBadge} status=${run.status} code=${run.code} />
    <//>
  `;
  const open =
    key &&
    id &&
    html`
      <${Fragment} key="${key} ${id}">
        <${OpenHeader} title="Trace" about=${html`Run <bdi>${id}</bdi>`} back=${linkTo(here)}>
          <a class="button" href=${linkTo({ office: "conversations", key })}>Conversation</a>
        <//>
        <div class="open-body">
          <${Trace} admin=${admin} threadKey=${key} runId=${id} listed=${pages.items?.find(isOpen)} />
        </div>
      <//>
    `;
  return html`
    <${Split} open=${open} hint="Choose a run to see its model calls, tools and prompts.">
      <div class="toolbar">
        <${Choice}
          label="Status"
          options=${STATUSES}
          value=${status}
          onChange=${(each) => go({ ...here, status: each })}
        />
        <${FilterField} label="User" value=${user} onChange=${setUser} />
      </div>
      <div class="rows">
        <${Paged} pages=${pages} none="There are no such runs.">
          ${(runs) => html`<ul>${runs.map(row)}</ul>`}
        <//>
      </div>
    <//>
  `;
}

function gistOf(run) {
  const facts = [run.code, run.actor && `by ${run.actor}`];
  if (run.endedAt) facts.push(duration(lengthOf(run)), counted(tokensOf(run.usage), "token"));
  return facts.filter(Boolean).join(" · ");
}
