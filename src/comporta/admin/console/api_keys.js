// An account's API keys.

import { call, drawing, get } from "./api.js";
import { badge, card, h, redraw, table } from "./elements.js";
import { moment } from "./format.js";
import { ask, endField, endOf, field, input, reveal, select } from "./forms.js";

const OVERLAPS = [["86400", "24 hours"], ["3600", "1 hour"], ["604800", "7 days"], ["0", "No longer"]];
const ENVIRONMENTS = [["live", "live"], ["sandbox", "sandbox"]];

export function apiKeysCard({ name, environment }, policy) {
  const [list, revealed] = [h("div"), h("div")];

  const change = async (...request) => {
    const { id, secret } = await call(...request);
    await refresh().catch(() => {});  // the change is made, and its secret must be shown
    return secret && reveal(revealed, id, secret);
  };
  const actions = ({ id, state, expires_at }) => state === "active" && h("div.actions", {},
    ask("Rotate", `Replace ${id} with a new API key that has the same rights and the same end?`,
      (values) => change("POST", `keys/${id}/rotate`, {}, { old_expires_after: Number(values.get("overlap")) }),
      () => field("The old one still works for", select("overlap", OVERLAPS))),
    ask("Set expiry", `When should ${id} stop working?`,
      (values) => change("PATCH", `keys/${id}`, {}, { expires_at: endOf(values) }),
      () => endField("Expires", expires_at)),
    ask("Revoke", `Revoke ${id}? This cannot be undone.`, () => change("POST", `keys/${id}/revoke`)));
  const row = (apiKey) => [
    [h("code", {}, apiKey.id), apiKey.environment === "sandbox" && badge("sandbox")],
    apiKey.scopes.join(" ") || "none",
    badge(apiKey.state, apiKey.state === "active" ? "good" : "plain"),
    moment(apiKey.created_at),
    apiKey.expires_at ? moment(apiKey.expires_at) : "never",
    actions(apiKey),
  ];
  const refresh = drawing(() => get("account/keys", { name }), ({ api_keys }) =>
    redraw(list, table(["Id", "Scopes", "State", "Created", "Expires", "Actions"], api_keys.map(row), "This account has no API keys.")));

  const create = ask("Create API key", "The secret will be shown once.", (values, doubt) => {
    const [scopes, expires_at] = [values.get("scopes").split(/[\s,]+/).filter(Boolean), endOf(values)];
    const unused = scopes.filter((scope) => !policy.scopes.includes(scope));
    if (unused.length) doubt(`No route asks for ${unused.join(" or ")}. The policy's scopes are: ${policy.scopes.join(", ") || "none"}.`);
    return change("POST", "account/keys", { name }, { scopes, environment: values.get("environment") ?? "live", expires_at });
  }, () => [
    field("Scopes, with spaces between", input("scopes", { placeholder: policy.scopes.length ? `such as ${policy.scopes[0]}` : "" })),
    policy.sandbox && field("Environment", select("environment", ENVIRONMENTS, environment)),
    endField("Expires"),
  ]);
  return { element: card("API keys", create, revealed, list), refresh };
}
