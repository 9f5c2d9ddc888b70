// The first page: the traffic of all workers, who is refused most, and the accounts nearest their limits.

import { get } from "./api.js";
import { allowanceName, gauge, trafficChart } from "./charts.js";
import { accountLink, address, card, fill, h, redraw, sandboxBadge, tabs } from "./elements.js";
import { duration, moment } from "./format.js";
import { PAGE_SIZE, longTable } from "./long_table.js";
import { refusalTables } from "./refusal_tables.js";

const NEAREST_TITLES = ["Account", "Plan", "Allowance", "Used", "Resets in"];
const NONE_IS_NEAR = "No account has used half of a limit or a quota.";
// The workers keep track of no more allowances than this.
const MOST_NEAREST = 100;

export function overviewPage({ span = "10m" }) {
  const warnings = h("div.warnings");
  const chart = h("div");
  const mostRefused = refusalTables({ span: "1h" }, { pageSize: 5 });
  const nearest = longTable(NEAREST_TITLES, "Filter by account", NONE_IS_NEAR);
  const nearestNote = h("p.note", {}, `Comporta keeps track of only the ${MOST_NEAREST} fullest allowances.`);

  async function refresh() {
    const [traffic, { accounts }, { notices }] = await Promise.all([
      get("traffic", { span }),
      get("nearest", { limit: MOST_NEAREST }),
      get("notices"),
      mostRefused.refresh(),
    ]);
    redraw(warnings, h("div", {}, notices.map(noticeParagraph)));
    fill(chart, trafficChart(traffic));
    nearest.show(accounts.map(nearestItem));
    // An account may have several of those allowances, so any long list may have been cut.
    nearestNote.hidden = accounts.length <= PAGE_SIZE;
  }

  const spanTabs = tabs(["10m", "1h", "24h", "30d"], span, (choice) => address("overview", { span: choice }));
  const lookUpLink = h("a", { href: address("refusals") }, "Look up a caller");
  const content = [
    warnings,
    card("Traffic", spanTabs, chart),
    card("Most refused in the last hour", lookUpLink, mostRefused.element),
    card("Nearest their limits", null, nearest.element, nearestNote),
  ];
  return { title: "Overview", live: true, refresh, content };
}

function noticeParagraph({ message, seen_at }) {
  return h("p.warning", {}, message, " ", h("span.note", {}, `Last seen ${moment(seen_at)}.`));
}

function nearestItem({ account, plan, environment, allowance }) {
  return {
    words: [account, environment],
    // The admin API has already put the fullest first.
    rank: 0,
    cells: () => [
      [accountLink(account, { environment }), sandboxBadge(environment)],
      plan,
      allowanceName(allowance),
      gauge(allowance),
      duration(allowance.reset_after),
    ],
  };
}
