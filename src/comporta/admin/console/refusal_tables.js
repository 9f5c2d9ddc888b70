// Lists refusals in two tables: those that were made, and those that a shadow limit would have made.

import { get, refreshAfterChange, refresher } from "./api.js";
import { accountLink, address, badge, h, note, redraw, routeWithCases, sandboxBadge } from "./elements.js";
import { day, moment, number, timeOfDay } from "./format.js";
import { pagedTable } from "./paged_table.js";

const TITLES = ["Caller", "Limit", "Route", "Answer", "Count", "Since", "Last"];
const SPANS_IN_WORDS = {
  "1h": "in the last hour",
  "24h": "in the last 24 hours",
  "7d": "in the last 7 days",
};
const DEFAULTS_NOTE =
  "The limit “default” is the account's own, and the route “*” is any request that no route matches.";
const HOURS_NOTE = "These are counted by the hour, so each time is the start of an hour.";
const INCOMPLETE_NOTE = "There were so many refusals that some were left out. These counts may be too low.";

// A browser that does not know its time zone names none, or this one. The policy's is then used.
const { timeZone = "" } = Intl.DateTimeFormat().resolvedOptions();
const BROWSER_ZONE = timeZone === "Etc/Unknown" ? "" : timeZone;

export const spanInWords = (span) => SPANS_IN_WORDS[span] ?? `on ${day(span)}`;

// Returns an `element`, a function `refresh`, and a function `restart` that goes back to the first pages.
//
// `query` has the admin API's parameters, and the caller may change it. `onReport` gets each answer.
export function refusalTables(query, { pageSize = 10, withCaller = true, onReport = () => {} } = {}) {
  const firstColumn = withCaller ? 0 : 1;
  const refresh = refresher(read, draw);
  // If this fails, the page's next refresh tells the operator.
  const refreshQuietly = () => refreshAfterChange(refresh);
  const real = pagedTable(TITLES.slice(firstColumn), pageSize, refreshQuietly);
  const shadowed = pagedTable(TITLES.slice(firstColumn), pageSize, refreshQuietly);
  const shadowedNote = h("p.note");
  const shadowedPart = h(
    "div.long-table",
    { role: "group", ariaLabel: "Would have been refused", hidden: true },
    h("h3", {}, "Would have been refused"),
    shadowedNote,
    shadowed.element,
  );
  const incompleteNote = h("p.doubt", { hidden: true }, INCOMPLETE_NOTE);
  const notes = h("div");

  async function read() {
    const common = { ...query, timezone: BROWSER_ZONE, limit: pageSize };
    try {
      const report = await get("refusals", { ...common, shadow: false, offset: real.offset() });
      if (!report.shadowed) return { report };
      const ofShadows = { ...common, span: report.span, shadow: true, offset: shadowed.offset() };
      return { report, shadowReport: await get("refusals", ofShadows) };
    } catch (error) {
      // An unknown caller, or a day that is no longer kept, does not fail the whole page.
      if (error.status === 404 || error.status === 422) return { problem: error.message };
      throw error;
    }
  }

  function draw({ report, shadowReport, problem }) {
    shadowedPart.hidden = !shadowReport;
    incompleteNote.hidden = !report || report.complete;
    if (problem) {
      real.show([], 0, problem);
      redraw(notes, h("div"));
      return;
    }
    const rowsOf = ({ refusals }) =>
      refusals.map((each) => ({ id: idOf(each), cells: cellsOf(each, report.span).slice(firstColumn) }));
    real.show(rowsOf(report), report.total, `No refusals ${spanInWords(report.span)}. ${report.hint ?? ""}`);
    if (shadowReport) {
      const times = report.shadowed === 1 ? "once" : `${number(report.shadowed)} times`;
      const text = `Shadow limits would have refused ${times}, but let the requests through.`;
      redraw(shadowedNote, new Text(text));
      shadowed.show(rowsOf(shadowReport), shadowReport.total);
    }
    redraw(notes, notesOn(report, [...report.refusals, ...(shadowReport?.refusals ?? [])]));
    onReport(report);
  }

  function restart() {
    real.toFirstPage();
    shadowed.toFirstPage();
    return refreshQuietly();
  }

  const element = h("div.long-table", {}, incompleteNote, real.element, shadowedPart, notes);
  return { element, refresh, restart };
}

function notesOn({ span }, shown) {
  const mentionsDefaults = shown.some(({ limit, route }) => limit === "default" || route === "*");
  return h(
    "div",
    {},
    span !== "1h" && shown.length > 0 && note(HOURS_NOTE),
    mentionsDefaults && note(DEFAULTS_NOTE),
  );
}

// A row is known by all that it has, except for what a further refusal would change.
const idOf = (refusals) => JSON.stringify({ ...refusals, count: null, first_at: null, last_at: null });

function cellsOf(refusals, span) {
  const time = (instant) => (span === "1h" ? timeOfDay(instant, "short") : moment(instant));
  // No caller got the status of a shadow limit's row, so it is not shown.
  const answer = refusals.shadow ? h("div.doubt", {}, "would have been refused") : [refusals.status, " "];
  return [
    callerCell(refusals, span),
    [refusals.limit ?? "none", refusals.shadow && badge("shadow")],
    routeWithCases(refusals.route, refusals.case ? [refusals.case] : []),
    [answer, h("span.note", {}, refusals.code)],
    number(refusals.count),
    time(refusals.first_at),
    time(refusals.last_at),
  ];
}

function callerCell({ account, environment, origin }, span) {
  // A plain call has neither, and nor has an action that runs for no account.
  if (account === null && !origin) return note("no account");
  return [
    account !== null && h("div", {}, accountLink(account, { environment }), sandboxBadge(environment)),
    origin && h("div", {}, h("a", { href: address("refusals", { of: origin, span }) }, origin)),
  ];
}
