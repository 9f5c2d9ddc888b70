// Lists all accounts' statements of a month, a page at a time.

import { accountLink, badge, fill, h, note, redraw, table } from "./elements.js";
import { longReader } from "./long_reads.js";
import { pageButtons } from "./paged_table.js";
import { AMOUNT_TITLES, amountCells, monthCell, quotaCell } from "./statement_cells.js";

const TITLES = ["Account", "Quota", "Month", ...AMOUNT_TITLES];
const ACCOUNTS_ON_A_PAGE = 20;

// `usualZone` is the policy's time zone.
export function statementList(usualZone, leaving) {
  const list = h("div");
  const start = longReader(list, leaving);
  const buttons = pageButtons(turnBy);
  let query;
  // The admin API pages only forwards, so this keeps the cursor of each page up to the one that is shown.
  let cursors;
  let nextCursor = null;

  function turnBy(step) {
    if (step < 0 ? cursors.length === 1 : nextCursor === null) return;
    cursors = step < 0 ? cursors.slice(0, -1) : [...cursors, nextCursor];
    nextCursor = null;
    start(readPage);
  }

  // One call gives up after 2,000 accounts that have no rows, so a page may take several calls.
  async function readPage(read) {
    const rows = [];
    let after = cursors.at(-1);
    let wanted = ACCOUNTS_ON_A_PAGE;
    do {
      const page = await read("statement", { ...query, after, limit: wanted });
      rows.push(...page.rows);
      wanted -= new Set(page.rows.map((row) => row.account)).size;
      after = page.next;
    } while (after !== null && wanted > 0);

    nextCursor = after;
    buttons.show(`Page ${cursors.length}`, { isFirst: cursors.length === 1, isLast: nextCursor === null });
    redraw(list, table(TITLES, rows.map(cellsOf), emptyText()));
  }

  function emptyText() {
    if (cursors.length > 1) return "There are no more statements.";
    return query.search ? "No statement of this month has that in its name." : "There are none.";
  }

  const cellsOf = (row) => [accountCell(row), quotaCell(row), monthCell(row, usualZone), ...amountCells(row)];

  return {
    element: h("div.long-table", {}, buttons.element, list),
    show(newQuery) {
      query = newQuery;
      cursors = [""];
      nextCursor = null;
      // The old rows go at once, so that nobody takes them for those of the new month.
      buttons.element.hidden = true;
      fill(list, note("Reading the statements…"));
      start(readPage);
    },
    refresh() {
      start(readPage);
    },
  };
}

// A deleted account has no page to link to.
function accountCell({ account, deleted }) {
  return deleted ? [h("bdi", {}, account), " ", badge("deleted", "bad")] : accountLink(account);
}
