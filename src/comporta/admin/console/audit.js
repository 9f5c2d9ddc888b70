// The page of the audit log, which lists every change, however it was made.

import { get } from "./api.js";
import { accountLink, address, card, h, note, pager, redraw, table } from "./elements.js";
import { moment } from "./format.js";
import { field, form, input } from "./forms.js";

const ACTIONS = {
  "account.create": "Created the account",
  "account.set": "Changed the account",
  "account.reset": "Reset what it had used",
  "account.delete": "Deleted the account",
  "account.restore": "Restored the account",
  "key.create": "Created an API key",
  "key.import": "Imported an API key",
  "key.rotate": "Rotated an API key",
  "key.set": "Changed an API key",
  "key.expire": "Set an API key's expiry",
  "key.revoke": "Revoked an API key",
  "credits.add": "Added credits",
  "credits.void": "Voided a credit",
  "token.create": "Created an admin token",
  "token.revoke": "Revoked an admin token",
  "block.add": "Blocked an address",
  "block.remove": "Ended a block",
  "lock.end": "Ended a lock",
  "idempotency.forget": "Forgot an idempotency key",
  "backup.merge": "Took a change from a backup",
};
// An entry's `actor` says how the change arrived.
const ACTORS = { admin: "console or admin API", command: "command", python: "Python", import: "import" };
const SETTING_LABELS = {
  ends_at: "until",
  idempotency_key: "idempotency key",
  billing_day: "billing day",
  timezone: "time zone",
  expires_at: "expires",
  old_expires_at: "old one expires",
  revoked_at: "revoked",
  overrides_end_at: "until",
};
const TITLES = ["When", "Who", "Account", "Change", "Details"];
const INSTANT = /\d{4}-\d\d-\d\dT[\d:]{8}Z/g;
// Instants are put into the browser's time zone only in settings with these names. Another setting, such as
// a credit's id, may look like an instant but must stay as it was typed.
const SETTINGS_WITH_INSTANTS = /_at$|^limit|^quota/;

export function auditPage({ after = "", account = "" }) {
  const list = h("div");
  const filter = account ? { account } : {};
  const emptyText = account ? "No change is recorded for that name." : "Nothing has changed yet.";

  async function refresh() {
    const { entries, next, hint } = await get("audit", { ...filter, after });
    const links = { Newest: after && filter, Older: next && { ...filter, after: next } };
    const entriesTable = table(TITLES, entries.map(entryRow), emptyText);
    redraw(list, h("div", {}, hint && note(hint), entriesTable, pager("audit", links)));
  }

  function applyFilter(values) {
    location.hash = address("audit", { account: values.get("account").trim() });
  }

  const accountField = field("Account (empty for all)", input("account", { value: account }));
  const filterForm = form("Filter", applyFilter, accountField);
  filterForm.classList.add("inline");
  return { title: "Audit log", refresh, content: card("Audit log", null, filterForm, list) };
}

function entryRow(entry) {
  const who = entry.who && h("div", {}, h("bdi", {}, entry.who));
  const changedSettings = Object.keys({ ...entry.details, ...entry.before });
  return [
    moment(entry.at),
    [who, h("span.note", {}, ACTORS[entry.actor] ?? entry.actor)],
    entry.account && accountLink(entry.account),
    ACTIONS[entry.action] ?? entry.action,
    changedSettings.map((name) => changeLine(entry, name)),
  ];
}

// Returns a line such as "plan: default → business", or "plan: business" if there was no old value.
function changeLine({ before, details }, name) {
  const label = h("span.note", {}, `${SETTING_LABELS[name] ?? name}: `);
  const oldValue = name in before && `${valueText(name, before[name])} → `;
  return h("div", {}, label, oldValue, valueText(name, details[name]));
}

function valueText(name, value) {
  if (typeof value === "boolean") return value ? "yes" : "no";
  if (Array.isArray(value)) return value.join(" ") || "none";
  if (value instanceof Object) {
    const members = Object.entries(value);
    return members.map(([member, inner]) => `${member} ${valueText(member, inner)}`).join(", ");
  }
  const text = String(value ?? "none");
  return SETTINGS_WITH_INSTANTS.test(name) ? text.replace(INSTANT, moment) : text;
}
