// Named admin tokens.

import { call, drawing, get } from "./api.js";
import { badge, card, h, redraw, table } from "./elements.js";
import { moment } from "./format.js";
import { ask, field, input, reveal, select } from "./forms.js";

const ROLES = [["viewer", "viewer: reads accounts and figures"], ["metrics", "metrics: reads /metrics only"], ["operator", "operator: changes anything"]];

export function tokens() {
  const [list, revealed] = [h("div"), h("div")];
  const change = async (path, body) => {
    const { name, secret } = await call("POST", path, {}, body);
    await refresh().catch(() => {});  // the change is made, and its secret must be shown
    return secret && reveal(revealed, name, secret);
  };
  const row = ({ name, role, created_at, revoked_at }) => [
    h("bdi", {}, name),
    role,
    revoked_at ? badge("revoked") : badge("active", "good"),
    moment(created_at),
    !revoked_at && ask("Revoke", `Revoke the admin token ${name}? This cannot be undone.`, () => change("tokens/revoke", { name })),
  ];
  const refresh = drawing(() => get("tokens"), (found) =>
    redraw(list, table(["Name", "Role", "State", "Created", "Actions"], found.tokens.map(row), "There are no named admin tokens.")));
  const create = ask("Create token", "The token will be shown once. Its name goes in the audit log.",
    (values) => change("tokens", Object.fromEntries(values)),
    () => [field("Name", input("name", { required: true })), field("Role", select("role", ROLES))]);
  return { title: "Admin tokens", live: true, refresh, content: card("Admin tokens", create, revealed, list) };
}
