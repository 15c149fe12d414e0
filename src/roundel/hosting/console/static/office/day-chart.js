// A month's usage as a bar for each day. The table by day has the same figures as text.
import { html, useState } from "../view.js";
import { count, dollars, tokensOf } from "./format.js";
import { Choice, Pending } from "./parts.js";
import { useRead } from "./reading.js";

const LABELS = { cost: "Cost", tokens: "Tokens", calls: "Calls" };
const MEASURES = {
  cost: { of: (total) => Number(total.pricedCost), written: dollars },
  tokens: { of: tokensOf, written: count },
  calls: { of: (total) => total.calls, written: count },
};

function daysOf(month) {
  const [year, number] = month.split("-").map(Number);
  const length = new Date(Date.UTC(year, number, 0)).getUTCDate();
  return Array.from({ length }, (_, index) => `${month}-${String(index + 1).padStart(2, "0")}`);
}

/** A round number for the top of the axis, whose half is round too. */
function topFor(highest) {
  if (!highest) return 2;
  const power = 10 ** Math.floor(Math.log10(highest));
  return [2, 4, 6, 8, 10].map((factor) => factor * power).find((top) => top >= highest);
}

export function DayChart({ admin, query, version, hasCost }) {
  const [measure, setMeasure] = useState(hasCost ? "cost" : "tokens");
  const read = useRead(admin, "/usage", { ...query, by: "day" }, { version });
  return html`
    <section class="sheet-card">
      <div class="toolbar">
        <h3>By day</h3>
        <${Choice} label="Chart" options=${LABELS} value=${measure} onChange=${setMeasure} />
      </div>
      ${
        read.value
          ? html`<${Bars} month=${query.month} totals=${read.value.items} measure=${measure} />`
          : html`<${Pending} ...${read} />`
      }
    </section>
  `;
}

function Bars({ month, totals, measure }) {
  const { of, written } = MEASURES[measure];
  const values = new Map(totals.map((total) => [total.day, of(total)]));
  const highest = Math.max(0, ...values.values());
  const top = topFor(highest);
  const bar = (day, index) => {
    const value = values.get(day) ?? 0;
    return html`
      <div class="day" title="${day}: ${written(value)}">
        ${value > 0 && html`<span class="day-bar" style=${{ height: `${(100 * value) / top}%` }} />`}
        <span class="day-number">${index + 1}</span>
      </div>
    `;
  };
  const leavesCallsOut = measure === "cost" && totals.some((total) => total.unpricedCalls);
  return html`
    <div class="day-chart" role="img" aria-label="${LABELS[measure]} by day. The highest is ${written(highest)}.">
      <div class="day-axis">
        ${[top, top / 2, 0].map((tick) => html`<span>${written(tick)}</span>`)}
      </div>
      <div class="days">${daysOf(month).map(bar)}</div>
    </div>
    ${leavesCallsOut && html`<p class="hint">Calls with no price are left out.</p>`}
  `;
}
