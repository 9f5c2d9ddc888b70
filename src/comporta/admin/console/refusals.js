// Who was refused in the last hour, by which limit and on which route, and the blocks.

import { call, drawing, get } from "./api.js";
import { accountLink, address, badge, card, h, note, redraw, table } from "./elements.js";
import { moment, number, timeOfDay } from "./format.js";
import { ask, field, form, input } from "./forms.js";

const caller = ({ account, environment, origin }) => [
  account !== null && h("div", {}, accountLink(account, { environment }), environment === "sandbox" && badge("sandbox")),
  origin && h("div", {}, h("a", { href: address("refusals", { of: origin }) }, origin)),
];

export function refusalsTable({ refusals, complete }, withCaller = true) {
  const row = (each) => [
    caller(each),
    [each.limit ?? "none", each.shadow && badge("shadow")],
    each.route,
    [each.status, " ", h("span.note", {}, each.code)],
    number(each.count),
    timeOfDay(each.first_at, "short"),
    timeOfDay(each.last_at, "short"),
  ].slice(withCaller ? 0 : 1);
  const titles = ["Caller", "Limit", "Route", "Answer", "Count", "Since", "Last"].slice(withCaller ? 0 : 1);
  return h("div", {}, table(titles, refusals.map(row), "No refusals in the last hour."),
    refusals.some(({ limit, route }) => limit === "default" || route === "*")
      && note("The limit “default” is the account's own, and the route “*” is any request that no route matches."),
    !complete && note("So many callers were refused that only the largest counts were kept. These may be too low."));
}

export function refusals({ of = "" }) {
  const [found, blocked] = [h("div"), h("div")];
  let origin = "";
  const change = async (...request) => {
    await call(...request);
    await refresh().catch(() => {});  // the change is made, and the next refresh reports an outage
  };
  const row = ({ network, ends_at }) => [
    network,
    moment(ends_at),
    ask("Unblock", `End the block of ${network}?`, () => change("DELETE", "blocks", { address: network })),
  ];
  const notFound = (error) => { if (error.status === 404) return { missing: error.message }; throw error; };
  const refresh = drawing(() => Promise.all([get("refusals", { of }).catch(notFound), get("blocks")]), ([why, { blocks }]) => {
    origin = why.kind === "origin" ? why.name : "";
    redraw(found, why.missing ? note(why.missing) : refusalsTable(why));
    redraw(blocked, table(["Network", "Until", "Actions"], blocks.map(row), "No address is blocked."));
  });
  const lookUp = form("Look up", (values) => { location.hash = address("refusals", { of: values.get("of").trim() }); },
    field("Account, address or request id (empty for the most refused)", input("of", { value: of })));
  lookUp.classList.add("inline");
  const block = ask("Block", "Every request from it will get 403, whatever its API key.",
    (values) => change("POST", "blocks", {}, Object.fromEntries(values)),
    () => [
      field("Address or network", input("address", { value: origin, required: true })),
      field("For how long", input("duration", { value: "1h", required: true })),
    ]);
  const content = [card("Refusals in the last hour", null, lookUp, found), card("Blocks", block, blocked)];
  return { title: "Refusals", live: true, refresh, content };
}
