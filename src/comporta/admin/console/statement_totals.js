// Adds up all accounts' statements of a month, and says whether the month can be invoiced.

import { badge, fill, h, note, table } from "./elements.js";
import { moment, number } from "./format.js";
import { longReader } from "./long_reads.js";
import { AMOUNTS, AMOUNT_TITLES, amountCells, quotaCell } from "./statement_cells.js";

const TITLES = ["Quota", ...AMOUNT_TITLES];
// If the browser's clock runs ahead of the server's, an open month is read again only this often.
const SHORTEST_WAIT_MS = 60_000;
const LONGEST_WAIT_MS = 2 ** 31 - 1; // `setTimeout` would end a longer wait at once.

// It calls `readAgain` when an open month is due to become final.
export function statementTotals(leaving, readAgain) {
  const element = h("div.long-table");
  const start = longReader(element, leaving);
  let query;
  // A sum is read again only if it can have changed, and never while it is being read.
  let isWorthRefreshing = false;
  let timer;
  leaving.addEventListener("abort", () => clearTimeout(timer));

  // The figures appear only when all are in, so that a part is never taken for the whole.
  async function addUp(read) {
    const sum = { quotas: new Map(), accounts: 0, openAccounts: 0, final: true, finalAt: "" };
    isWorthRefreshing = false;
    clearTimeout(timer);
    let after = "";
    do {
      fill(element, note(`Adding up the statements: ${number(sum.accounts)} accounts so far.`));
      const page = await read("statement/totals", { ...query, after });
      addPage(sum, page);
      after = page.next;
    } while (after !== null);
    isWorthRefreshing = !sum.final;
    if (!sum.final) {
      const wait = Math.max(Date.parse(sum.finalAt) - Date.now(), SHORTEST_WAIT_MS);
      timer = setTimeout(readAgain, Math.min(wait, LONGEST_WAIT_MS));
    }
    const rows = [...sum.quotas.values()].map((total) => [quotaCell(total), ...amountCells(total)]);
    fill(element, verdictOn(sum), rows.length > 0 && table(TITLES, rows));
  }

  return {
    element,
    show(newQuery) {
      query = newQuery;
      start(addUp);
    },
    refresh: () => isWorthRefreshing && start(addUp),
  };
}

function addPage(sum, page) {
  sum.accounts += page.accounts;
  sum.openAccounts += page.open_accounts;
  sum.final &&= page.final;
  // These instants are all in UTC, so they sort as text.
  if (page.final_at && page.final_at > sum.finalAt) sum.finalAt = page.final_at;
  for (const part of page.quotas) {
    const total = sum.quotas.get(part.quota);
    if (total) for (const name of AMOUNTS) total[name] = BigInt(total[name]) + BigInt(part[name]);
    else sum.quotas.set(part.quota, part);
  }
}

function verdictOn({ accounts, openAccounts, final, finalAt }) {
  if (!accounts) return note("No account has a statement for this month.");
  const all = accounts === 1 ? "1 account" : `${number(accounts)} accounts`;
  const verdict = (mark, text) => h("p.verdict", { role: "status" }, mark, " ", text);
  if (final) return verdict(badge("final", "good"), `The month is final for ${all}. You can invoice it.`);
  const reason = openAccounts ? `Still open for ${number(openAccounts)} of ${all}.` : "It is not over yet.";
  return verdict(badge("open"), `${reason} All will be final on ${moment(finalAt)}.`);
}
