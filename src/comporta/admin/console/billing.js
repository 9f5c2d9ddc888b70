// An account's statement and its credits.

import { call, drawing, get } from "./api.js";
import { card, h, redraw, table } from "./elements.js";
import { day, moment, number } from "./format.js";
import { ask, endField, endOf, field, input, select } from "./forms.js";

const statementRow = ({ quota, from, to, used, included, credits, overage }) =>
  [quota, `${day(from)} to ${day(to)}`, ...[used, included, credits, overage].map(number)];

const creditRow = ({ id, quota, amount, left, added_at, expires_at }) =>
  [h("bdi", {}, id), quota, `${number(left)} of ${number(amount)}`, moment(added_at), expires_at ? moment(expires_at) : "never"];

export function billingCard(name, policy) {
  const [months, balances] = [h("div"), h("div")];
  const refresh = drawing(() => Promise.all([
    get("statement", { account: name }), get("statement", { account: name, previous: true }), get("account/credits", { name }),
  ]), ([current, previous, { credits }]) => {
    const rows = [...current.rows, ...previous.rows].map(statementRow);
    redraw(months, table(["Quota", "Month", "Used", "Included", "Credits", "Overage"], rows, "The policy has no quotas."));
    redraw(balances, table(["Credit", "Quota", "Left", "Added", "Expires"], credits.map(creditRow), "This account has no credits."));
  });

  const add = ask("Add credits", "Credits are spent after the plan's amount, and carry over.", async (values) => {
    const [amount, id] = [values.get("amount").trim(), values.get("id").trim()];
    if (!/^\d+$/.test(amount)) throw new Error("Write the amount as a whole number, with no separators.");
    const added = await call("POST", "account/credits", { name }, { quota: values.get("quota"), amount: Number(amount), expires_at: endOf(values), id });
    await refresh().catch(() => {});  // the change is made, and the next refresh reports an outage
    if (!added.new) throw new Error(`${id} was added before, so nothing more was added.`);
  }, () => [
    field("Quota", select("quota", policy.sold_quotas.map((quota) => [quota, quota]))),
    field("Amount", input("amount", { inputMode: "numeric", required: true })),
    // It has an id from the start, so that sending it again after a lost answer adds nothing twice.
    field("Id, such as an invoice's number", input("id", { value: `credit_${Date.now().toString(36)}`, required: true })),
    endField("Expires"),
  ]);
  return { element: card("Billing", policy.sold_quotas.length > 0 && add, months, balances), refresh };
}
