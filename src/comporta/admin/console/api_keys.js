// The card that lists, creates, caps, rotates and ends an account's API keys.

import { get, refresher } from "./api.js";
import { dialogButton, revealSecret } from "./dialogs.js";
import { badge, card, h, redraw, sandboxBadge, table } from "./elements.js";
import { moment } from "./format.js";
import { endField, endOf, field, input, select } from "./forms.js";

// After a rotation, the old API key still works for the chosen number of seconds.
const OVERLAPS = [["86400", "24 hours"], ["3600", "1 hour"], ["604800", "7 days"], ["0", "No longer"]];
const ENVIRONMENTS = [["live", "live"], ["sandbox", "sandbox"]];
const TITLES = ["Id", "Scopes and caps", "State", "Created", "Last used", "Expires", "Actions"];
const QUOTA_FIELD = "quotas."; // A quota's name follows, as in the admin API's errors and states.
const NO_SETTINGS = { name: null, limit: null, quotas: {} };

export function apiKeysCard({ name, environment }, policy) {
  const list = h("div");
  const secretPlace = h("div");
  const policyQuotas = Object.keys(policy.plans[0].quotas); // Every plan lists every quota.

  const refresh = refresher(
    () => get("account/keys", { name }),
    ({ api_keys }) => redraw(list, table(TITLES, api_keys.map(row), "This account has no API keys.")),
  );

  const showSecret = ({ id, secret }) => revealSecret(secretPlace, id, secret);

  function row(apiKey) {
    const isActive = apiKey.state === "active";
    return [
      [
        apiKey.name && h("div", {}, h("bdi", {}, apiKey.name)),
        h("code", {}, apiKey.id),
        sandboxBadge(apiKey.environment),
      ],
      [apiKey.scopes.join(" ") || "no scopes", capLines(apiKey)],
      badge(apiKey.state, isActive ? "good" : "plain"),
      moment(apiKey.created_at),
      apiKey.last_used_at ? moment(apiKey.last_used_at) : "not seen",
      apiKey.expires_at ? moment(apiKey.expires_at) : "never",
      isActive && h("div.actions", {}, actionButtons(apiKey)),
    ];
  }

  function capLines({ limit, quotas }) {
    const lines = limit ? [`requests: ${limit}`] : [];
    for (const [quota, rate] of Object.entries(quotas)) {
      lines.push(`${quota}: ${rate}${policyQuotas.includes(quota) ? "" : " (no such quota, so no effect)"}`);
    }
    return lines.map((line) => h("div", {}, line));
  }

  // A cap on a quota that has left the policy gets a field too, so that the operator can remove it.
  function settingFields({ name: apiKeyName, limit, quotas }) {
    const rates = new Map(Object.entries(quotas));
    const capField = (capped, fieldName, rate, example) => field(
      `Cap on ${capped} (empty for none)`,
      input(fieldName, { value: rate ?? "", placeholder: `such as ${example}` }),
    );
    const quotaNames = [...new Set([...policyQuotas, ...rates.keys()])];
    return [
      field("Name", input("name", { value: apiKeyName ?? "", maxLength: 100 })),
      capField("the request rate", "limit", limit, "10/minute"),
      quotaNames.map((quota) => capField(quota, QUOTA_FIELD + quota, rates.get(quota), "500/month")),
    ];
  }

  function actionButtons(apiKey) {
    const { id, state, expires_at } = apiKey;
    const path = `keys/${id}`;
    const edit = dialogButton({
      label: "Edit",
      question: `Change the name or the caps of ${id}.`,
      makeFields: () => settingFields(apiKey),
      request(values) {
        const { body, seen } = editedSettings(values, apiKey);
        return Object.keys(body).length ? { method: "PATCH", path, body, seen: { ...seen, state } } : null;
      },
      refresh,
    });
    const rotate = dialogButton({
      label: "Rotate",
      question: `Replace ${id} with a new API key?`,
      makeFields: () => field("The old one still works for", select("overlap", OVERLAPS)),
      request(values) {
        const body = { old_expires_after: Number(values.get("overlap")) };
        return { method: "POST", path: `${path}/rotate`, body, seen: { state, expires_at } };
      },
      refresh,
      done: showSecret,
    });
    const setExpiry = dialogButton({
      label: "Set expiry",
      question: `When should ${id} stop working?`,
      makeFields: () => endField("Expires", "expires_at", expires_at),
      request(values) {
        const body = { expires_at: endOf(values, "expires_at") };
        return { method: "PATCH", path, body, seen: { state, expires_at } };
      },
      refresh,
    });
    const revoke = dialogButton({
      label: "Revoke",
      question: `Revoke ${id}?`,
      request: () => ({ method: "POST", path: `${path}/revoke`, seen: { state } }),
      refresh,
    });
    return [edit, rotate, setExpiry, revoke];
  }

  const createButton = dialogButton({
    label: "Create API key",
    question: `Create an API key for “${name}”. Its secret will be shown once.`,
    makeFields() {
      const placeholder = policy.scopes.length ? `such as ${policy.scopes[0]}` : "";
      return [
        field("Scopes, with spaces between", input("scopes", { placeholder })),
        policy.sandbox && field("Environment", select("environment", ENVIRONMENTS, environment)),
        endField("Expires", "expires_at"),
        settingFields(NO_SETTINGS),
      ];
    },
    request(values) {
      const body = {
        scopes: values.get("scopes").split(/[\s,]+/).filter(Boolean),
        environment: values.get("environment") ?? "live",
        expires_at: endOf(values, "expires_at"),
        ...editedSettings(values, NO_SETTINGS).body,
      };
      return { method: "POST", path: "account/keys", query: { name }, body };
    },
    refresh,
    done: showSecret,
  });

  return { element: card("API keys", createButton, secretPlace, list), refresh };
}

// Returns the name and the caps that the operator has edited as `body`, and their old values as `seen`.
// The others are left out, so that somebody else's change to one of them stays. An emptied field gives null,
// which removes the setting.
function editedSettings(values, stored) {
  const storedValues = new Map([["name", stored.name], ["limit", stored.limit]]);
  for (const [quota, rate] of Object.entries(stored.quotas)) storedValues.set(QUOTA_FIELD + quota, rate);
  const body = {};
  const seen = {};
  for (const [fieldName, text] of values) {
    const isQuota = fieldName.startsWith(QUOTA_FIELD);
    const value = text.trim() || null;
    const storedValue = storedValues.get(fieldName) ?? null;
    if (!(isQuota || storedValues.has(fieldName)) || value === storedValue) continue;
    seen[fieldName] = storedValue;
    if (isQuota) body.quotas = { ...body.quotas, [fieldName.slice(QUOTA_FIELD.length)]: value };
    else body[fieldName] = value;
  }
  return { body, seen };
}
