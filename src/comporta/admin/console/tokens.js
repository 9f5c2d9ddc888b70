// The page that lists, creates and revokes named admin tokens.

import { get, refresher } from "./api.js";
import { dialogButton, revealSecret } from "./dialogs.js";
import { badge, card, h, redraw, table } from "./elements.js";
import { moment } from "./format.js";
import { field, input, select } from "./forms.js";

const ROLES = [
  ["viewer", "viewer: reads accounts and figures"],
  ["metrics", "metrics: reads /metrics only"],
  ["operator", "operator: changes anything"],
];
const TITLES = ["Name", "Role", "State", "Created", "Actions"];

export function tokensPage() {
  const list = h("div");
  const secretPlace = h("div");

  const refresh = refresher(
    () => get("tokens"),
    ({ tokens }) => redraw(list, table(TITLES, tokens.map(row), "There are no named admin tokens.")),
  );

  function row({ name, role, state, created_at }) {
    const isActive = state === "active";
    return [
      h("bdi", {}, name),
      role,
      badge(state, isActive ? "good" : "plain"),
      moment(created_at),
      isActive && revokeButton(name, { role, created_at }),
    ];
  }

  function revokeButton(name, seen) {
    return dialogButton({
      label: "Revoke",
      question: `Revoke the admin token “${name}”?`,
      request: () => ({ method: "POST", path: "tokens/revoke", body: { name }, seen }),
      refresh,
    });
  }

  const createButton = dialogButton({
    label: "Create token",
    question: "Create an admin token, which will be shown once.",
    makeFields: () => [
      field("Name", input("name", { required: true })),
      field("Role", select("role", ROLES)),
    ],
    mainField: "name",
    request: (values) => ({ method: "POST", path: "tokens", body: Object.fromEntries(values) }),
    refresh,
    done: ({ name, secret }) => revealSecret(secretPlace, name, secret),
  });

  const content = card("Admin tokens", createButton, secretPlace, list);
  return { title: "Admin tokens", live: true, refresh, content };
}
