// The cards of an account's page that say why it is refused, and that settle a lost outcome.

import { call, drawing, get } from "./api.js";
import { allowanceName, gauge } from "./charts.js";
import { card, fill, h, note, redraw, table } from "./elements.js";
import { moment } from "./format.js";
import { ask, field, form, input } from "./forms.js";
import { refusalsTable } from "./refusals.js";

const STATES = { running: "Still running", finished: "Finished", outcome_unknown: "Outcome unknown" };
const AFTERWARDS = {
  finished: "Its request has finished, so the next request with it will do that work a second time.",
  outcome_unknown: "The next request with it will run. Forget it only if its work was not done.",
};

export function refusalsCard({ name, environment }) {
  const list = h("div");
  const refresh = drawing(() => get("refusals", { of: name }), ({ refusals, complete }) =>
    redraw(list, refusalsTable({ refusals: refusals.filter((each) => each.environment === environment), complete }, false)));
  const others = note("An origin's limit, a block and a bad API key are counted for the caller's address instead.");
  return { refresh, element: card("Refusals in the last hour", null, list, others) };
}

export function otherLimitsCard(query) {
  const list = h("div");
  const element = card("Other limits that apply", null, list);
  const row = (limit) => [
    allowanceName(limit),
    limit.routes.map((route) => h("div", {}, route)).concat(!limit.routes.length && "all"),
    limit.used === null ? `counted per ${limit.per.join(" and ")}` : gauge(limit),
  ];
  const refresh = drawing(() => get("account/limits", query), ({ limits }) => {
    element.hidden = !limits.length;
    redraw(list, table(["Limit", "Routes", "Used"], limits.map(row), ""));
  });
  return { refresh, element };
}

export function idempotencyCard(query) {
  const found = h("div");
  let lookUps = 0;
  const lookUp = form("Look up", async (values) => {
    const user = values.get("user");
    const named = { ...query, idempotency_key: values.get("idempotency_key"), ...user && { user } };
    const asked = lookUps += 1;
    fill(found);
    const { idempotency_key, state, status, location, expires_at } = await get("account/idempotency", named);
    if (asked !== lookUps) return;  // the fields were edited while the answer was on its way
    const title = `“${idempotency_key}”${user ? ` of the user ${user}` : ""}`;
    const forget = state !== "running" && ask("Forget", `Forget the idempotency key ${title}? ${AFTERWARDS[state]}`, async () => {
      await call("DELETE", "account/idempotency", { ...named, state });
      fill(found, note(`Forgotten. The next request with ${title} will run.`));
    });
    fill(found, table(["Idempotency key", "State", "First answer", "Kept until", "Actions"],
      [[title, STATES[state], [status ?? "none", " ", location], expires_at && moment(expires_at), forget]]));
  }, field("Idempotency key", input("idempotency_key", { required: true })), field("User (if it had one)", input("user")));
  // A result that stayed beside other text would pass for that text's.
  lookUp.addEventListener("input", () => { lookUps += 1; fill(found); });
  return card("Idempotency keys", null, lookUp, found);
}
