// The page on which an operator closes a month: all accounts' statements, their totals and their CSV file.

import { download, get } from "./api.js";
import { address, card, fill, h, note } from "./elements.js";
import { monthName, number } from "./format.js";
import { form, searchBox, select } from "./forms.js";
import { AMOUNTS_NOTE } from "./statement_cells.js";
import { statementList } from "./statement_list.js";
import { statementTotals } from "./statement_totals.js";

const BYTES_IN_A_MEGABYTE = 1e6;

// `leaving` is an AbortSignal, which fires when the operator leaves the page.
export async function billingPage({ month = "", search = "" }, leaving) {
  const [{ months, timezone }, policy] = await Promise.all([get("statement/months"), get("plans")]);
  const totals = statementTotals(leaving, refresh);
  const list = statementList(timezone, leaving);
  const monthNote = h("p.note");
  const downloadPlace = h("div");

  // With no month, the admin API gives each account's current one.
  const monthQuery = () => (month ? { month } : {});

  function showMonth() {
    fill(monthNote, describeMonth(month), policy.sandbox && " Sandbox use is never billed.");
    fill(downloadPlace, downloadForm(month, monthQuery()));
    totals.show(monthQuery());
    list.show({ ...monthQuery(), search });
  }

  function rememberChoice() {
    history.replaceState(null, "", address("billing", { month, search }));
  }

  // An old link may name a month that is no longer kept. The cards then say so.
  const listed = !month || months.includes(month) ? months : [...months, month];
  const options = [["", "Current months"], ...listed.map((each) => [each, monthName(each)])];
  const monthChoice = Object.assign(select("month", options, month), {
    ariaLabel: "Month",
    onchange() {
      month = monthChoice.value;
      rememberChoice();
      showMonth();
    },
  });
  const nameSearch = searchBox(search, (text) => {
    search = text;
    rememberChoice();
    list.show({ ...monthQuery(), search });
  });

  // Both cards can take long, so they read by themselves and the page does not wait for them.
  function refresh() {
    if (!downloadPlace.firstChild) return showMonth();
    totals.refresh();
    return list.refresh();
  }

  return {
    title: "Billing",
    refresh,
    content: [
      h("div.heading", {}, h("h1", {}, "Billing"), monthChoice),
      card("All accounts", null, totals.element, monthNote, downloadPlace),
      card("Statements", nameSearch, list.element, note(AMOUNTS_NOTE)),
    ],
  };
}

function describeMonth(month) {
  if (!month) return "These are the months that are running. To invoice, choose a month that is over.";
  return `For an account with its own billing day, this is the month that ends in ${monthName(month)}.`
    + " A change of billing day can leave an account with no such month, or with two.";
}

function downloadForm(month, query) {
  const fileName = `statement-${month || "current"}.csv`;
  const command = `comporta statement ${month && `--month ${month} `}--csv`;
  const progress = h("p.note");

  function showProgress(bytes) {
    fill(progress, `Reading the statements: ${number(Math.round(bytes / BYTES_IN_A_MEGABYTE))} MB so far.`);
  }

  async function submit() {
    showProgress(0);
    try {
      await download("statement.csv", query, fileName, showProgress);
    } finally {
      fill(progress);
    }
    return `Downloaded ${fileName}.`;
  }

  const element = form("Download CSV", submit);
  element.dataset.change = `Download ${fileName}`;
  const sameAs = ["The file has every account, and is what ", h("code", {}, command), " prints."];
  element.querySelector(".actions").append(progress);
  element.append(note(sameAs));
  return element;
}
