// The card with an account's statements of this month and the last.

import { get, refresher } from "./api.js";
import { address, card, h, redraw, table } from "./elements.js";
import { day } from "./format.js";
import { AMOUNT_TITLES, amountCells, monthCell, quotaCell } from "./statement_cells.js";

// `showRecords(from, to)` is left out if the policy keeps no usage records.
export function statementCard(name, { records_kept_for: keptFor }, showRecords) {
  const list = h("div");
  const titles = ["Quota", "Month", ...AMOUNT_TITLES, ...(showRecords ? ["Actions"] : [])];

  function read() {
    const query = { account: name };
    return Promise.all([get("statement", query), get("statement", { ...query, previous: true })]);
  }

  function cellsOf(row) {
    const cells = [quotaCell(row), monthCell(row, row.timezone), ...amountCells(row)];
    const hasRecords = Object.hasOwn(keptFor, row.quota) && row.used > 0;
    return showRecords ? [...cells, hasRecords && recordsButton(row)] : cells;
  }

  function recordsButton({ quota, from, to }) {
    const title = `Show the records behind ${quota} from ${day(from)} to ${day(to)}`;
    return h("button.quiet", { type: "button", title, onclick: () => showRecords(from, to) }, "Records");
  }

  function draw([thisMonth, lastMonth]) {
    const rows = [...thisMonth.rows, ...lastMonth.rows].map(cellsOf);
    redraw(list, table(titles, rows, "The policy has no quotas."));
  }

  const otherMonths = h("a", { href: address("billing", { search: name }) }, "Other months");
  return { element: card("Statement", otherMonths, list), refresh: refresher(read, draw) };
}
