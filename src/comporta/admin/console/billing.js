// The card with an account's statement and its credits.

import { get, refresher } from "./api.js";
import { dialogButton } from "./dialogs.js";
import { badge, card, h, note, redraw, table } from "./elements.js";
import { day, moment, number } from "./format.js";
import { endField, endOf, field, fieldError, input, select, wholeNumberOf } from "./forms.js";

const STATEMENT_TITLES = ["Quota", "Month", "Used", "Included", "Credits", "Overage", "Estimated"];
const CREDIT_TITLES = ["Credit", "Quota", "Left", "State", "Added", "Expires", "Reason", "Actions"];

// A credit also changes what is left of a quota, so each change here calls `refreshPage`.
export function billingCard(name, policy, refreshPage) {
  const statementPlace = h("div");
  const creditsPlace = h("div");

  function read() {
    return Promise.all([
      get("statement", { account: name }),
      get("statement", { account: name, previous: true }),
      get("account/credits", { name }),
    ]);
  }

  function draw([thisMonth, lastMonth, { credits }]) {
    const statementRows = [...thisMonth.rows, ...lastMonth.rows].map(statementRow);
    redraw(statementPlace, table(STATEMENT_TITLES, statementRows, "The policy has no quotas."));
    const creditRows = credits.map((credit) => creditRow(credit, name, refreshPage));
    redraw(creditsPlace, table(CREDIT_TITLES, creditRows, "This account has no credits."));
  }

  const add = policy.sold_quotas.length > 0 && addButton(name, policy.sold_quotas, refreshPage);
  return { element: card("Billing", add, statementPlace, creditsPlace), refresh: refresher(read, draw) };
}

function statementRow({ quota, unit, from, to, final, used, included, credits, overage, estimated }) {
  return [
    [quota, unit && unit !== quota && note(`in ${unit}`)],
    [`${day(from)} to ${day(to)} `, final ? badge("final", "good") : badge("open")],
    ...[used, included, credits, overage, estimated].map(number),
  ];
}

function creditRow(credit, name, refresh) {
  const isActive = credit.state === "active";
  const lostNote = credit.lost > 0 && note(`${number(credit.lost)} lost`);
  const reasons = [credit.reason, credit.void_reason].filter(Boolean);
  return [
    h("bdi", {}, credit.id),
    credit.quota,
    `${number(credit.left)} of ${number(credit.amount)}`,
    [badge(credit.state, isActive ? "good" : "plain"), lostNote],
    moment(credit.added_at),
    credit.expires_at ? moment(credit.expires_at) : "never",
    reasons.map((reason) => h("div", {}, h("bdi", {}, reason))),
    isActive && voidButton(credit, name, refresh),
  ];
}

const reasonField = () => field("Reason (optional)", input("reason", { maxLength: 500 }));

const reasonOf = (values) => values.get("reason").trim() || null;

function voidButton({ id, state }, name, refresh) {
  return dialogButton({
    label: "Void",
    question: `Void the credit “${id}”?`,
    makeFields: reasonField,
    request(values) {
      const body = { id, reason: reasonOf(values) };
      return { method: "POST", path: "account/credits/void", query: { name }, body, seen: { state } };
    },
    refresh,
  });
}

function addButton(name, soldQuotas, refresh) {
  // A credit gets this id if the operator gives none. If an answer is lost and the operator submits the form
  // again, the same id is sent, so the credit is not added twice.
  let fallbackId;
  return dialogButton({
    label: "Add credits",
    question: `Add credits to “${name}”.`,
    makeFields() {
      fallbackId = `credit_${crypto.getRandomValues(new BigUint64Array(1))[0].toString(16)}`;
      return [
        field("Quota", select("quota", soldQuotas.map((quota) => [quota, quota]))),
        field("Amount", input("amount", { inputMode: "numeric", required: true })),
        field("Id, such as an invoice's number (optional)", input("id")),
        endField("Expires", "expires_at"),
        reasonField(),
      ];
    },
    request(values) {
      const body = {
        quota: values.get("quota"),
        amount: wholeNumberOf(values, "amount"),
        expires_at: endOf(values, "expires_at"),
        id: values.get("id").trim() || fallbackId,
        reason: reasonOf(values),
      };
      return { method: "POST", path: "account/credits", query: { name }, body };
    },
    refresh,
    done({ credit, new: isNew }) {
      if (!isNew) throw fieldError("id", `“${credit.id}” was added before, so nothing more was added.`);
    },
  });
}
