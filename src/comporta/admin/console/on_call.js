// The cards of an account's page that say why it is refused, and that settle a lost outcome.

import { call, drawing, get } from "./api.js";
import { allowanceName, gauge } from "./charts.js";
import { card, fill, h, note, redraw, table } from "./elements.js";
import { moment } from "./format.js";
import { ask, field, form, input } from "./forms.js";
import { refusalsTable } from "./refusals.js";

const STATES = { running: "Still running", finished: "Finished", outcome_unknown: "Outcome unknown" };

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
  const lookUp = form("Look up", async (values) => {
    const user = values.get("user");
    const named = { ...query, idempotency_key: values.get("idempotency_key"), ...user && { user } };
    fill(found);
    const { state, status, location, expires_at } = await get("account/idempotency", named);
    const forget = state !== "running" && ask("Forget",
      "The next request with this idempotency key will run. Forget it only if its work was not done.", async () => {
        await call("DELETE", "account/idempotency", named);
        fill(found, note("Forgotten. The next request with it will run."));
      });
    fill(found, table(["State", "First answer", "Kept until", "Actions"],
      [[STATES[state], [status ?? "none", " ", location], expires_at && moment(expires_at), forget]]));
  }, field("Idempotency key", input("idempotency_key", { required: true })), field("User (if it had one)", input("user")));
  return card("Idempotency keys", null, lookUp, found);
}
