// A month's usage and cost: totals, budgets, a chart by day and a table. The server does every sum that is shown.
import { go } from "../state/address.js";
import { Button, IconButton, Problem } from "../ui/controls.js";
import { html } from "../view.js";
import { ALL_TENANTS } from "./admin.js";
import { DayChart } from "./day-chart.js";
import { count, counted, dollars, moment, tokensOf } from "./format.js";
import { Choice, InSteps, Pending, Table, save } from "./parts.js";
import { useAction, useRead } from "./reading.js";

const GROUPINGS = { "user,model": "User and model", user: "User", model: "Model", agent: "Agent", day: "Day" };
const PERIODS = { day: "Daily", week: "Weekly", month: "Monthly" };
const MOST_ROWS = 10_000;
// Without it, Excel reads a CSV file in the system's own encoding, and garbles names.
const BYTE_ORDER_MARK = "\ufeff";
const MONTH = new Intl.DateTimeFormat([], { month: "long", year: "numeric", timeZone: "UTC" });

/** Months are written as 2027-01. */
function shifted(month, by) {
  const date = new Date(`${month}-01`);
  date.setUTCMonth(date.getUTCMonth() + by);
  return date.toISOString().slice(0, 7);
}

export function Usage({ admin, address }) {
  const thisMonth = new Date().toISOString().slice(0, 7);
  const month = /^2\d{3}-(0[1-9]|1[0-2])$/.test(address.get("month")) ? address.get("month") : thisMonth;
  const by = Object.hasOwn(GROUPINGS, address.get("by")) ? address.get("by") : "user,model";
  const query = { tenant: admin.tenant, month };
  // Other rows are read afresh, and the rest with them, so that the figures on the page agree.
  const whole = useRead(admin, "/usage", { ...query, by: "month" }, { version: by });
  const show = (changes) => go({ office: "usage", month, by, ...changes }, { replace: true });
  const action = useAction();

  async function download() {
    const csv = await admin.blob("/usage.csv", { ...query, by });
    save(new Blob([BYTE_ORDER_MARK, csv], { type: csv.type }), `usage-${month}.csv`);
  }

  const body = () => {
    if (!whole.value) return html`<${Pending} ...${whole} />`;
    const [total] = whole.value.items;
    if (!total) return html`<p class="hint quiet">No model was called in this month.</p>`;
    return html`
      <${Totals} total=${total} />
      <${DayChart} key=${month} admin=${admin} query=${query} version=${by} hasCost=${Number(total.pricedCost) > 0} />
      <section class="sheet-card">
        <div class="toolbar">
          <${Choice} label="Rows" options=${GROUPINGS} value=${by} onChange=${(each) => show({ by: each })} />
          <${Button} aria-disabled=${action.isBusy} onClick=${() => action.run(download)}>Download CSV<//>
        </div>
        <${Problem}>${action.problem}<//>
        <${Breakdown} admin=${admin} query=${query} by=${by} />
      </section>
    `;
  };
  return html`
    <div class="sheet">
      <div class="months">
        <${IconButton} icon="back" label="Earlier month" onClick=${() => show({ month: shifted(month, -1) })} />
        <h2 aria-live="polite">${MONTH.format(new Date(`${month}-01`))}</h2>
        <${IconButton}
          icon="chevron"
          label="Later month"
          aria-disabled=${month >= thisMonth}
          onClick=${() => month < thisMonth && show({ month: shifted(month, 1) })}
        />
        <span class="hint">Days are in UTC.</span>
      </div>
      ${month === thisMonth && html`<${Budgets} admin=${admin} version=${by} />`}
      ${body()}
    </div>
  `;
}

/** An unknown price is never shown as nothing to pay. */
function costOf({ cost, pricedCost, calls, unpricedCalls }) {
  if (cost !== null) return dollars(cost);
  return unpricedCalls === calls ? "No price" : `At least ${dollars(pricedCost)}`;
}

function Totals({ total }) {
  const tiles = [
    ["Cost", costOf(total), total.unpricedCalls > 0 && `${counted(total.unpricedCalls, "call")} with no price`],
    [
      "Model calls",
      count(total.calls),
      total.estimatedCalls > 0 && `${count(total.estimatedCalls)} with estimated tokens`,
    ],
    ["Tokens in", count(total.inputTokens), total.cachedInputTokens > 0 && `${count(total.cachedInputTokens)} cached`],
    ["Tokens out", count(total.outputTokens), total.reasoningTokens > 0 && `${count(total.reasoningTokens)} reasoning`],
  ];
  const tile = ([name, figure, note]) => html`
    <div class="sheet-card">
      <dt>${name}</dt>
      <dd>
        <strong>${figure}</strong>
        <span class="hint">${note}</span>
      </dd>
    </div>
  `;
  return html`<dl class="tiles">${tiles.map(tile)}</dl>`;
}

function Budgets({ admin, version }) {
  const isOfAll = admin.may(ALL_TENANTS) && !admin.tenant;
  return isOfAll
    ? html`<p class="hint">Name a tenant to see its budgets.</p>`
    : html`<${TenantBudgets} admin=${admin} version=${version} />`;
}

function TenantBudgets({ admin, version }) {
  const { value, error } = useRead(admin, "/budgets", { tenant: admin.tenant }, { version });
  if (error) return html`<${Problem}>The budgets did not load. ${error.message}<//>`;
  return value?.items.map((budget) => html`<${Budget} budget=${budget} />`);
}

function Budget({ budget }) {
  const { agent, unit, period, limit, used, left, resetsAt } = budget;
  const amount = (number) => (unit === "tokens" ? counted(Number(number), "token") : dollars(number));
  const isUsedUp = Number(left) === 0;
  const title = `${PERIODS[period]} budget · ${agent}`;
  return html`
    <section class="sheet-card budget">
      <h3>${title}</h3>
      <span>${amount(used)} of ${amount(limit)}</span>
      <meter aria-label=${title} max=${limit} value=${used} low=${limit * 0.8} high=${limit * 0.99} optimum="0" />
      <span class="hint">Starts again ${moment(resetsAt)}</span>
      ${isUsedUp ? html`<span class="badge bad">Used up</span>` : html`<span class="hint">${amount(left)} left</span>`}
    </section>
  `;
}

function Breakdown({ admin, query, by }) {
  const read = useRead(admin, "/usage", { ...query, by, limit: MOST_ROWS });
  if (!read.value) return html`<${Pending} ...${read} />`;
  const { items, next } = read.value;
  const largestFirst = (a, b) => b.pricedCost - a.pricedCost || tokensOf(b) - tokensOf(a);
  const rows = by === "day" ? items : items.toSorted(largestFirst);
  const name = (field, row) => {
    if (field === "user") return admin.nameOf({ tenant: row.tenant, user: row.user ?? "Erased users" });
    return row[field] || "Unknown";
  };
  const columns = [
    ...by.split(",").map((field) => ({
      title: GROUPINGS[field],
      cell: (row) => html`<bdi>${name(field, row)}</bdi>`,
    })),
    { title: "Calls", isNumber: true, cell: (row) => count(row.calls) },
    { title: "Tokens in", isNumber: true, cell: (row) => count(row.inputTokens) },
    { title: "Tokens out", isNumber: true, cell: (row) => count(row.outputTokens) },
    {
      title: "Cost",
      isNumber: true,
      cell: (row) => html`<span title=${row.cost}>${costOf(row)}</span>`,
    },
  ];
  return html`
    ${
      next &&
      html`<p class="hint">These are only the first ${count(MOST_ROWS)} rows by name. The CSV has them all.</p>`
    }
    <${InSteps} key=${by} items=${rows}>
      ${(shown) => html`<${Table} label="Usage" columns=${columns} rows=${shown} />`}
    <//>
  `;
}
