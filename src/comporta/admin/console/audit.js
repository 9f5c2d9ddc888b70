// Every change to an account, an API key or an admin token, however it was made.

import { get } from "./api.js";
import { accountLink, address, card, fill, h, pager, table } from "./elements.js";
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
  "key.expire": "Set an API key's expiry",
  "key.revoke": "Revoked an API key",
  "credits.add": "Added credits",
  "credits.void": "Voided a credit",
  "token.create": "Created an admin token",
  "token.revoke": "Revoked an admin token",
  "block.add": "Blocked an address",
  "block.remove": "Ended a block",
  "idempotency.forget": "Forgot an idempotency key",
  "backup.merge": "Took a change from a backup",
};
const WAYS = { admin: "console or admin API", command: "command", python: "Python", import: "import" };
const SETTINGS = { ends_at: "until", idempotency_key: "idempotency key", billing_day: "billing day", timezone: "time zone", expires_at: "expires", old_expires_at: "old one expires", revoked_at: "revoked", overrides_end_at: "until" };
const INSTANT = /\d{4}-\d\d-\d\dT[\d:]{8}Z/g;
const HOLDS_INSTANTS = /_at$|^limit|^quota/;  // an id that looks like one stays as it was typed

function shown(name, value) {
  if (typeof value === "boolean") return value ? "yes" : "no";
  if (Array.isArray(value)) return value.join(" ") || "none";
  if (value instanceof Object) return Object.entries(value).map(([name, each]) => `${name} ${shown(name, each)}`).join(", ");
  const text = String(value ?? "none");
  return HOLDS_INSTANTS.test(name) ? text.replace(INSTANT, moment) : text;
}

const changes = ({ before, details }) => Object.keys({ ...details, ...before }).map((name) => h("div", {},
  h("span.note", {}, `${SETTINGS[name] ?? name}: `), name in before && `${shown(name, before[name])} → `, shown(name, details[name])));

const row = (entry) => [
  moment(entry.at),
  [entry.who && h("div", {}, h("bdi", {}, entry.who)), h("span.note", {}, WAYS[entry.actor] ?? entry.actor)],
  entry.account && accountLink(entry.account),
  ACTIONS[entry.action] ?? entry.action,
  changes(entry),
];

export function audit({ after = "", account = "" }) {
  const [list, filter] = [h("div"), account ? { account } : {}];
  const refresh = async () => {
    const { entries, next } = await get("audit", { ...filter, after });
    const empty = account ? "No change is recorded for an account with exactly that name." : "Nothing has changed yet.";
    fill(list, table(["When", "Who", "Account", "Change", "Details"], entries.map(row), empty),
      pager("audit", { Newest: after && filter, Older: next && { ...filter, after: next } }));
  };
  const choose = form("Filter", (values) => { location.hash = address("audit", { account: values.get("account").trim() }); },
    field("Account (empty for all)", input("account", { value: account })));
  choose.classList.add("inline");
  return { title: "Audit log", refresh, content: card("Audit log", null, choose, list) };
}
