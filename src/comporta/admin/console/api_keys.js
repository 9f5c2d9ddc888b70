// An account's API keys.

import { call, get } from "./api.js";
import { ask, badge, card, field, fill, h, select, table } from "./elements.js";
import { instantOf, localInput, moment } from "./format.js";

const OVERLAPS = [["86400", "24 hours"], ["3600", "1 hour"], ["604800", "7 days"], ["0", "No longer"]];

const expiryField = (instant) =>
  field("Expires (empty for never)", h("input", { type: "datetime-local", name: "expires_at", value: localInput(instant) }));

export async function apiKeysCard(name, policy) {
  const list = h("div");
  const revealed = h("div", { role: "status" });

  const change = async (...request) => {
    const { id, secret } = await call(...request);
    if (secret) {
      fill(revealed, h("div.secret", {}, `Copy the secret of ${id} now. It is shown this once.`, h("code", { id: "secret" }, secret)));
    }
    await load();
  };
  const actions = ({ id, state, expires_at }) => state === "active" && h("div.actions", {},
    ask("Rotate", `Replace ${id} with a new API key that has the same rights?`,
      (values) => change("POST", `keys/${id}/rotate`, {}, { old_expires_after: Number(values.get("overlap")) }),
      () => field("The old one still works for", select("overlap", OVERLAPS))),
    ask("Set expiry", `When should ${id} stop working?`,
      (values) => change("PATCH", `keys/${id}`, {}, { expires_at: instantOf(values.get("expires_at")) }),
      () => expiryField(expires_at)),
    ask("Revoke", `Revoke ${id}? This cannot be undone.`, () => change("POST", `keys/${id}/revoke`)));
  const row = (apiKey) => [
    [h("code", {}, apiKey.id), apiKey.environment === "sandbox" && badge("sandbox")],
    apiKey.scopes.join(" ") || "none",
    badge(apiKey.state, apiKey.state === "active" ? "good" : "plain"),
    moment(apiKey.created_at),
    apiKey.expires_at ? moment(apiKey.expires_at) : "never",
    actions(apiKey),
  ];
  const load = async () => {
    const { api_keys } = await get("account/keys", { name });
    fill(list, table(["Id", "Scopes", "State", "Created", "Expires", "Actions"], api_keys.map(row), "This account has no API keys."));
  };

  const create = ask("Create API key", "The secret will be shown once.", (values) => change("POST", "account/keys", { name }, {
    scopes: values.get("scopes").split(/\s+/).filter(Boolean),
    environment: values.get("environment") ?? "live",
    expires_at: instantOf(values.get("expires_at")),
  }), () => [
    field("Scopes, with spaces between", h("input", { name: "scopes", placeholder: policy.scopes.length ? `such as ${policy.scopes[0]}` : "" })),
    policy.sandbox && field("Environment", select("environment", [["live", "live"], ["sandbox", "sandbox"]])),
    expiryField(null),
  ]);
  await load();
  return card("API keys", create, revealed, list);
}
