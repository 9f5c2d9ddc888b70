// Traffic across all workers, who is refused, and the accounts nearest their limits.

import { get } from "./api.js";
import { allowanceName, gauge, trafficChart } from "./charts.js";
import { accountLink, address, badge, card, fill, h, redraw, table, tabs } from "./elements.js";
import { duration, moment } from "./format.js";
import { refusalsTable } from "./refusals.js";

export function overview({ span = "10m" }) {
  const [warnings, chart, nearest, refused] = [h("div.warnings"), h("div"), h("div"), h("div")];
  const row = ({ account, plan, environment, allowance }) => [
    [accountLink(account, { environment }), environment === "sandbox" && badge("sandbox")],
    plan,
    allowanceName(allowance),
    gauge(allowance),
    duration(allowance.reset_after),
  ];
  const refresh = async () => {
    const [traffic, { accounts }, { notices }, why] = await Promise.all([
      get("traffic", { span }), get("nearest"), get("notices"), get("refusals", { limit: 5 })]);
    redraw(warnings, h("div", {}, notices.map(({ message, seen_at }) =>
      h("p.warning", {}, message, " ", h("span.note", {}, `Last seen ${moment(seen_at)}.`)))));
    fill(chart, trafficChart(traffic));
    redraw(refused, refusalsTable(why));
    redraw(nearest, table(["Account", "Plan", "Allowance", "Used", "Resets in"], accounts.map(row),
      "No account has used half of a limit or a quota."));
  };
  const spans = tabs(["10m", "1h", "24h", "30d"], span, (each) => address("overview", { span: each }));
  const more = h("a", { href: address("refusals") }, "Look up a caller");
  const content = [warnings, card("Traffic", spans, chart), card("Most refused in the last hour", more, refused),
    card("Nearest their limits", null, nearest)];
  return { title: "Overview", live: true, refresh, content };
}
