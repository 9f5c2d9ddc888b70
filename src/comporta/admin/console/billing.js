// An account's statement and its credits.

import { call, drawing, get } from "./api.js";
import { badge, card, h, note, redraw, table } from "./elements.js";
import { day, moment, number } from "./format.js";
import { ask, endField, endOf, field, input, select } from "./forms.js";

const statementRow = ({ quota, unit, from, to, final, used, included, credits, overage, estimated }) => [
  [quota, unit && unit !== quota && note(`in ${unit}`)],
  [`${day(from)} to ${day(to)} `, final ? badge("final", "good") : badge("open")],
  ...[used, included, credits, overage, estimated].map(number),
];

const stateOf = ({ state, lost }) => [badge(state, state === "active" ? "good" : undefined), lost > 0 && note(`${number(lost)} lost`)];

const reasonField = () => field("Reason (optional)", input("reason", { maxLength: 500 }));

const reasonIn = (values) => values.get("reason").trim() || null;

export function billingCard(name, policy, onChange) {
  const [months, balances] = [h("div"), h("div")];
  const refresh = drawing(() => Promise.all([
    get("statement", { account: name }), get("statement", { account: name, previous: true }), get("account/credits", { name }),
  ]), ([current, previous, { credits }]) => {
    const rows = [...current.rows, ...previous.rows].map(statementRow);
    redraw(months, table(["Quota", "Month", "Used", "Included", "Credits", "Overage", "Estimated"], rows, "The policy has no quotas."));
    const titles = ["Credit", "Quota", "Left", "State", "Added", "Expires", "Reason", "Actions"];
    redraw(balances, table(titles, credits.map(creditRow), "This account has no credits."));
  });

  const creditRow = (credit) => [
    h("bdi", {}, credit.id),
    credit.quota,
    `${number(credit.left)} of ${number(credit.amount)}`,
    stateOf(credit),
    moment(credit.added_at),
    credit.expires_at ? moment(credit.expires_at) : "never",
    [credit.reason, credit.void_reason].filter(Boolean).map((reason) => h("div", {}, h("bdi", {}, reason))),
    credit.state === "active" && voidButton(credit),
  ];

  const voidButton = ({ id, quota, left }) => ask("Void",
    `Void the credit “${id}”? The account loses what is left of it, now ${number(left)} of ${quota}. What it has paid for stays paid.`,
    async (values) => {
      await call("POST", "account/credits/void", { name }, { id, reason: reasonIn(values) });
      await onChange().catch(() => {});  // the change is made, and the next refresh reports an outage
    }, reasonField);

  const add = ask("Add credits", "Credits are spent after the plan's amount, and carry over. They first repay what the account owes.", async (values) => {
    const [amount, id] = [values.get("amount").trim(), values.get("id").trim()];
    if (!/^\d+$/.test(amount)) throw new Error("Write the amount as a whole number, with no separators.");
    const added = await call("POST", "account/credits", { name }, { quota: values.get("quota"), amount: Number(amount), expires_at: endOf(values), id, reason: reasonIn(values) });
    await onChange().catch(() => {});  // the change is made, and the next refresh reports an outage
    if (!added.new) throw new Error(`${id} was added before, so nothing more was added.`);
  }, () => [
    field("Quota", select("quota", policy.sold_quotas.map((quota) => [quota, quota]))),
    field("Amount", input("amount", { inputMode: "numeric", required: true })),
    // It has an id from the start, so that sending it again after a lost answer adds nothing twice.
    field("Id, such as an invoice's number", input("id", { value: `credit_${Date.now().toString(36)}`, required: true })),
    endField("Expires"),
    reasonField(),
  ]);
  return { element: card("Billing", policy.sold_quotas.length > 0 && add, months, balances), refresh };
}
