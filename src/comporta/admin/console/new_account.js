// The card that creates an account, or restores a deleted one.

import { call, get } from "./api.js";
import { address, card } from "./elements.js";
import { dialogButton, field, form, input, select } from "./forms.js";

export const planChoices = (plans) => plans.map(({ name, limits }) => [name, `${name} (${limits.default})`]);

export const newAccountCard = (plans) => card("New account", restoreButton(), createForm(plans));

function createForm(plans) {
  async function submit(values, warn) {
    // A name that differs from another only in letter case, accents or spacing is probably a mistake.
    // `warn` throws the first time, so the account is created only if the operator submits again.
    const lookAlikes = await get("accounts/look-alikes", { name: values.get("name") });
    if (lookAlikes.names.length) {
      const quotedNames = lookAlikes.names.map((name) => `“${name}”`);
      warn(`There is already an account named ${quotedNames.join(" and ")}.`);
    }
    const account = await call("POST", "accounts", {}, Object.fromEntries(values));
    location.hash = address("account", { name: account.name });
  }
  const element = form(
    "Create account",
    submit,
    field("Name", input("name", { required: true })),
    field("Plan", select("plan", planChoices(plans), "default")),
  );
  element.classList.add("inline");
  return element;
}

function restoreButton() {
  return dialogButton({
    label: "Restore",
    question: "Bring a deleted account back with its settings, use and credits? It gets no API keys.",
    makeFields: () => field("Name of the deleted account", input("name", { required: true })),
    async submit(values) {
      const account = await call("POST", "account/restore", { name: values.get("name") });
      location.hash = address("account", { name: account.name });
    },
  });
}
