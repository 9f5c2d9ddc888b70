// The card that creates an account, or restores a deleted one.

import { changeForm } from "./changes.js";
import { dialogButton } from "./dialogs.js";
import { address, card } from "./elements.js";
import { field, input, select } from "./forms.js";

export const planChoices = (plans) => plans.map(({ name, limits }) => [name, `${name} (${limits.default})`]);

export const newAccountCard = (plans) => card("New account", restoreButton(), createForm(plans));

function openAccount({ name }) {
  location.hash = address("account", { name });
}

function createForm(plans) {
  const { element } = changeForm({
    action: "Create account",
    title: "Create an account",
    fields: [
      field("Name", input("name", { required: true })),
      field("Plan", select("plan", planChoices(plans), "default")),
    ],
    mainField: "name",
    request: (values) => ({ method: "POST", path: "accounts", body: Object.fromEntries(values) }),
    done: openAccount,
  });
  element.classList.add("inline");
  return element;
}

function restoreButton() {
  return dialogButton({
    label: "Restore",
    question: "Bring a deleted account back.",
    makeFields: () => field("Name of the deleted account", input("name", { required: true })),
    mainField: "name",
    request: (values) => ({ method: "POST", path: "account/restore", query: Object.fromEntries(values) }),
    done: openAccount,
  });
}
