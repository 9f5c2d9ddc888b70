// The card from which an operator ends the lock that a guard on failures has put on someone.

import { dialogButton } from "./dialogs.js";
import { card, fill, h, note, table } from "./elements.js";
import { field, fieldError, input, select } from "./forms.js";

const LABELS = new Map([
  ["account", "account"],
  ["origin", "address"],
  ["user", "user"],
  ["api_key", "API key's id"],
]);
// A caller need not have these.
const OPTIONAL = ["user", "api_key"];
const NOTHING_TO_CLEAR = "There was no lock and no failed attempt to clear. Check the spelling.";

// Each guard is { route, values }, where `values` names what the guard counts by, such as ["body.email"].
export function locksCard(guards) {
  const outcome = h("p.done", { role: "status", tabIndex: -1 });

  const unlockButton = dialogButton({
    label: "Unlock",
    question: "End someone's lock, and clear their failed attempts.",
    makeFields() {
      fill(outcome);
      return unlockFields(guards);
    },
    request(values) {
      const { route } = guards[values.get("guard")];
      return { method: "POST", path: "locks/end", body: { route, values: values.getAll("value") } };
    },
    done({ unlocked }, values) {
      // The dialog stays open, so that the operator can mend a typing mistake.
      if (!unlocked) throw fieldError("value", NOTHING_TO_CLEAR);
      const { route } = guards[values.get("guard")];
      return fill(outcome, `Ended any lock on ${route}, and cleared the failed attempts.`);
    },
  });

  const rows = guards.map((guard) => [guard.route, countedBy(guard)]);
  const hint = note("Ask whoever is locked out for these values. Comporta keeps no list of who is locked."
    + " The audit log does not get the values.");
  return card("Locks", unlockButton, outcome, table(["Route", "Locks by"], rows), hint);
}

// Returns the choice of a guard, and the fields of whichever guard is chosen.
function unlockFields(guards) {
  const hasTwin = (guard) => guards.some((other) => other !== guard && other.route === guard.route);
  const titleOf = (guard) => (hasTwin(guard) ? `${guard.route}, by ${countedBy(guard)}` : guard.route);
  const choice = select("guard", guards.map((guard, index) => [String(index), titleOf(guard)]));
  const valueFields = h("div.fields");
  const valueField = (name) => field(labelOf(name), input("value", { required: !OPTIONAL.includes(name) }));
  choice.onchange = () => fill(valueFields, guards[choice.value].values.map(valueField));
  choice.onchange();
  return [field("Route", choice), valueFields];
}

const countedBy = ({ values }) => values.map(labelOf).join(" and ") || "one count for everybody";

// For example, "body.email" is labelled "email (body)".
function labelOf(name) {
  const [place, ...path] = name.split(".");
  return path.length ? `${path.join(".")} (${place})` : LABELS.get(name) ?? name;
}
