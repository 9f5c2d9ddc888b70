// The card with an account's credits and what became of each, and the warnings about its balance.

import { get, refresher } from "./api.js";
import { dialogButton } from "./dialogs.js";
import { badge, card, h, note, redraw } from "./elements.js";
import { moment, number } from "./format.js";
import { endField, endOf, field, fieldError, input, select, wholeNumberOf } from "./forms.js";
import { longTable } from "./long_table.js";
import { amount } from "./statement_cells.js";

const TITLES = ["Credit", "State", "Amount", "Spent", "Left", "History", "Actions"];

// A credit also changes what is left of a quota, so each change here calls `refreshPage`.
// `showBalances` takes the account's allowances.
export function creditsCard(name, soldQuotas, refreshPage) {
  const balances = h("div");
  const list = longTable(TITLES, "Filter by id, state or reason", "This account has no credits.");

  const itemOf = (credit) => ({
    words: [credit.id, credit.quota, credit.state, credit.reason, credit.void_reason],
    rank: 0,
    cells: () => creditRow(credit, name, refreshPage),
  });

  function showBalances(allowances) {
    const lines = allowances.filter(hasBalance).map((quota) => h("p", {}, balanceInWords(quota)));
    redraw(balances, h("div", {}, lines));
    balances.hidden = !lines.length;
  }

  const add = soldQuotas.length > 0 && addButton(name, soldQuotas, refreshPage);
  const refresh = refresher(
    () => get("account/credits", { name }),
    ({ credits }) => list.show(credits.map(itemOf)),
  );
  return { element: card("Credits", add, balances, list.element), refresh, showBalances };
}

// An account that has never had a credit has no balance, so it is never low.
const hasBalance = ({ credits }) => credits !== null;

function balanceInWords({ name, credits }) {
  if (credits >= 0) return `The balance of ${name} is ${number(credits)}.`;
  return `The account owes ${number(-credits)} of ${name}. Its next credit repays that first.`;
}

export function balanceWarnings(allowances) {
  function warningOn(quota) {
    const { credits, low_balance: lowBalance } = quota;
    if (credits >= (lowBalance ?? 0)) return null;
    const threshold = lowBalance && ` That is below the policy's low_balance of ${number(lowBalance)}.`;
    return h("p.warning", {}, h("strong", {}, "Low balance. "), balanceInWords(quota), threshold || null);
  }
  return h("div", {}, allowances.filter(hasBalance).map(warningOn));
}

function creditRow(credit, name, refresh) {
  const isActive = credit.state === "active";
  const spent = credit.amount - credit.left - credit.lost;
  return [
    [h("bdi", {}, credit.id), note(credit.quota)],
    badge(credit.state, isActive ? "good" : "ended"),
    ...[credit.amount, spent, credit.left].map(amount),
    historyOf(credit),
    isActive && voidButton(credit, name, refresh),
  ];
}

function historyOf({ state, added_at, reason, expires_at, voided_at, void_reason, lost }) {
  const event = (text, why) => h("div", {}, text, why && note(h("bdi", {}, why)));
  const unspent = `with ${number(lost)} unspent`;
  return [
    event(`Added ${moment(added_at)}`, reason),
    state === "active" && event(expires_at ? `Expires ${moment(expires_at)}` : "Never expires"),
    state === "expired" && event(`Expired ${moment(expires_at)}, ${unspent}`),
    state === "voided" && event(`Voided ${moment(voided_at)}, ${unspent}`, void_reason),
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
