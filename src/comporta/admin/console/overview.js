// Traffic across all workers, and the accounts nearest their limits.

import { get } from "./api.js";
import { allowanceName, gauge, trafficChart } from "./charts.js";
import { accountLink, address, badge, card, fill, h, redraw, table, tabs } from "./elements.js";
import { duration, moment } from "./format.js";

export function overview({ span = "10m" }) {
  const [warnings, chart, nearest] = [h("div.warnings"), h("div"), h("div")];
  const row = ({ account, plan, environment, stored, allowance }) => [
    [stored ? accountLink(account, { environment }) : h("bdi", {}, account), environment === "sandbox" && badge("sandbox")],
    plan,
    allowanceName(allowance),
    gauge(allowance),
    duration(allowance.reset_after),
  ];
  const refresh = async () => {
    const [traffic, { accounts }, { notices }] = await Promise.all([get("traffic", { span }), get("nearest"), get("notices")]);
    redraw(warnings, h("div", {}, notices.map(({ message, seen_at }) =>
      h("p.warning", {}, message, " ", h("span.note", {}, `Last seen ${moment(seen_at)}.`)))));
    fill(chart, trafficChart(traffic));
    redraw(nearest, table(["Account", "Plan", "Allowance", "Used", "Resets in"], accounts.map(row),
      "No account has used half of a limit or a quota."));
  };
  const spans = tabs(["10m", "1h", "24h", "30d"], span, (each) => address("overview", { span: each }));
  return { title: "Overview", live: true, refresh, content: [warnings, card("Traffic", spans, chart), card("Nearest their limits", null, nearest)] };
}
