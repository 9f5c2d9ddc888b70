// Shows who was refused in the last hour, by which limit and on which route. The page of refusals also has
// the blocked addresses and the locks.

import { get, refresher } from "./api.js";
import {
  accountLink, address, badge, card, h, note, redraw, routeWithCases, sandboxBadge, table,
} from "./elements.js";
import { number, timeOfDay } from "./format.js";
import { field, form, input } from "./forms.js";
import { blocksCard } from "./ip_blocks.js";
import { locksCard } from "./locks.js";

const TITLES = ["Caller", "Limit", "Route", "Answer", "Count", "Since", "Last"];
const DEFAULTS_NOTE =
  "The limit “default” is the account's own, and the route “*” is any request that no route matches.";
const INCOMPLETE_NOTE =
  "So many callers were refused that only the largest counts were kept. These may be too low.";

export async function refusalsPage({ of = "" }) {
  const { guards } = await get("guards");
  const refusalsPlace = h("div");
  // If the operator has looked up an address, the Block dialog starts with that address.
  let shownOrigin = "";

  const blocks = blocksCard(() => shownOrigin);
  const refreshRefusals = refresher(() => readRefusals(of), draw);
  const refresh = () => Promise.all([refreshRefusals(), blocks.refresh()]);

  function draw(report) {
    shownOrigin = report.kind === "origin" ? report.name : "";
    redraw(refusalsPlace, report.notFound ? note(report.notFound) : refusalsTable(report));
  }

  const content = [
    card("Refusals in the last hour", null, lookUpForm(of), refusalsPlace),
    blocks.element,
    guards.length > 0 && locksCard(guards),
  ];
  return { title: "Refusals", live: true, refresh, content };
}

// An unknown caller does not fail the whole page. The admin API's message is returned as `notFound`.
async function readRefusals(of) {
  try {
    return await get("refusals", { of });
  } catch (error) {
    if (error.status === 404) return { notFound: error.message };
    throw error;
  }
}

function lookUpForm(of) {
  function submit(values) {
    location.hash = address("refusals", { of: values.get("of").trim() });
  }
  const label = "Account, address or request id (empty for the most refused)";
  const element = form("Look up", submit, field(label, input("of", { value: of })));
  element.classList.add("inline");
  return element;
}

// Returns the card on an account's page, which has only that account's refusals in one environment.
export function refusalsCard({ name, environment }) {
  const list = h("div");

  function draw({ refusals, complete }) {
    const inEnvironment = refusals.filter((each) => each.environment === environment);
    redraw(list, refusalsTable({ refusals: inEnvironment, complete }, { withCaller: false }));
  }

  const hint = note(
    "An origin's limit, a block and a bad API key are counted for the caller's address instead.",
  );
  return {
    element: card("Refusals in the last hour", null, list, hint),
    refresh: refresher(() => get("refusals", { of: name }), draw),
  };
}

export function refusalsTable({ refusals, complete }, { withCaller = true } = {}) {
  const firstColumn = withCaller ? 0 : 1;
  const rows = refusals.map((each) => refusalsRow(each).slice(firstColumn));
  const mentionsDefaults = refusals.some(({ limit, route }) => limit === "default" || route === "*");
  return h(
    "div",
    {},
    table(TITLES.slice(firstColumn), rows, "No refusals in the last hour."),
    mentionsDefaults && note(DEFAULTS_NOTE),
    !complete && note(INCOMPLETE_NOTE),
  );
}

function refusalsRow(refusals) {
  return [
    callerCell(refusals),
    [refusals.limit ?? "none", refusals.shadow && badge("shadow")],
    routeWithCases(refusals.route, refusals.case ? [refusals.case] : []),
    [
      refusals.shadow && h("div.doubt", {}, "would have been refused"),
      [refusals.status, " ", h("span.note", {}, refusals.code)],
    ],
    number(refusals.count),
    timeOfDay(refusals.first_at, "short"),
    timeOfDay(refusals.last_at, "short"),
  ];
}

function callerCell({ account, environment, origin }) {
  // A plain call has neither, and nor has an action that runs for no account.
  if (account === null && !origin) return note("no account");
  return [
    account !== null && h("div", {}, accountLink(account, { environment }), sandboxBadge(environment)),
    origin && h("div", {}, h("a", { href: address("refusals", { of: origin }) }, origin)),
  ];
}
