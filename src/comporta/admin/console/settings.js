// The form of an account's settings: its plan, its time zone, its billing day and its suspension.

import { session } from "./api.js";
import { changeForm } from "./changes.js";
import { fill, h } from "./elements.js";
import { checkbox, field, input, select } from "./forms.js";
import { planChoices } from "./new_account.js";

const isCheckbox = (control) => control.type === "checkbox";

// Returns a control's value as the admin API takes it. There, null removes a setting.
function read(control) {
  if (isCheckbox(control)) return control.checked;
  return control.type === "number" ? control.valueAsNumber : control.value.trim() || null;
}

function write(control, value) {
  if (isCheckbox(control)) control.checked = value;
  else control.value = value ?? "";
}

// Returns the form as `element`, and a function `show` that brings it up to date with the account.
//
// The form sends only the edited settings, so that it does not undo somebody else's change to another one.
export function settingsForm(name, plans, refresh) {
  const planSelect = select("plan", planChoices(plans));
  // This holds what each control showed before the operator edited it.
  const seen = {};
  let latestAccount;

  const controls = () => [...element.elements].filter((control) => control.name);
  const isEdited = (control) => control.name in seen && read(control) !== seen[control.name];

  function request() {
    const edited = controls().filter(isEdited);
    if (!edited.length) return null;
    const byName = (valueOf) => Object.fromEntries(edited.map((control) => [control.name, valueOf(control)]));
    const state = byName((control) => seen[control.name]);
    return { method: "PATCH", path: "account", query: { name }, body: byName(read), seen: state };
  }

  function done(account) {
    if (!account) return "Nothing has changed.";
    show(account, { evenIfEdited: true });
    return "Saved.";
  }

  function addPlanIfMissing(value, label) {
    const isOffered = [...planSelect.options].some((option) => option.value === value);
    if (!isOffered) planSelect.append(h("option", { value }, label));
  }

  // A refresh leaves an edited field alone, so that it does not erase what the operator is typing.
  function show(account, { evenIfEdited = false } = {}) {
    latestAccount = account;
    // The form shows only a plan that an operator set. An empty value leaves the plan to the application.
    const plan = account.plan_source === "operator" ? account.plan : null;
    if (account.external || !plan) addPlanIfMissing("", "The application's");
    // The account's plan is missing from the choices only if the policy no longer has it.
    if (plan) addPlanIfMissing(plan, `${plan} (gone, so default applies)`);

    for (const control of controls()) {
      control.disabled = !session.mayChange;
      const value = { ...account, plan }[control.name];
      if (isEdited(control) && read(control) !== value && !evenIfEdited) continue;
      if (value !== read(control)) {
        // An earlier "Saved." is cleared, because it was about another value.
        fill(element.querySelector("[role=status]"));
        write(control, value);
      }
      seen[control.name] = value;
    }
  }

  const { element } = changeForm({
    action: "Save",
    title: `Save the settings of “${name}”`,
    fields: [
      field("Plan", planSelect),
      field("Time zone", input("timezone", { placeholder: "the policy's" })),
      field("Billing day", input("billing_day", { type: "number", min: 1, max: 31, required: true })),
      checkbox("Suspended", { name: "suspended" }),
    ],
    request,
    refresh,
    done,
    onstale: () => show(latestAccount, { evenIfEdited: true }),
  });
  element.querySelector(".actions").hidden = !session.mayChange;
  return { element, show };
}
