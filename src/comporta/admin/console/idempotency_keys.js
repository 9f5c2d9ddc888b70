// The card that looks up one of an account's idempotency keys, and can forget it.

import { get } from "./api.js";
import { dialogButton } from "./dialogs.js";
import { card, fill, h, note, table } from "./elements.js";
import { moment } from "./format.js";
import { field, form, input } from "./forms.js";

const TITLES = ["Idempotency key", "State", "First answer", "Kept until", "Actions"];
const STATES = { running: "Still running", finished: "Finished", outcome_unknown: "Outcome unknown" };

export function idempotencyCard(accountQuery) {
  const result = h("div");
  // Each look-up and each edit of the form starts a new turn. An answer from an earlier turn is dropped.
  let latestTurn = 0;

  function startTurn() {
    latestTurn += 1;
    fill(result);
    return latestTurn;
  }

  async function lookUp(values) {
    const user = values.get("user");
    const query = { ...accountQuery, idempotency_key: values.get("idempotency_key") };
    if (user) query.user = user;
    await show(query, startTurn());
  }

  async function show(query, turn) {
    const { user, idempotency_key, state, status, location, expires_at } =
      await get("account/idempotency", query);
    if (turn !== latestTurn) return;

    const title = user ? `“${idempotency_key}” of the user “${user}”` : `“${idempotency_key}”`;
    const row = [
      title,
      STATES[state],
      [status ?? "none", " ", location],
      expires_at && moment(expires_at),
      state !== "running" && forgetButton(query, title, { state, expires_at }),
    ];
    fill(result, table(TITLES, [row]));
  }

  function forgetButton(query, title, seen) {
    return dialogButton({
      label: "Forget",
      question: `Forget the idempotency key ${title}?`,
      request: () => ({ method: "DELETE", path: "account/idempotency", query, seen }),
      refresh: () => show(query, startTurn()),
      done() {
        fill(result, note(`Forgotten. The next request with ${title} will run.`));
      },
    });
  }

  const lookUpForm = form(
    "Look up",
    lookUp,
    field("Idempotency key", input("idempotency_key", { required: true })),
    field("User (if it had one)", input("user")),
  );
  // An edit clears the result, which the operator could otherwise take for that of the new text.
  lookUpForm.addEventListener("input", startTurn);
  return card("Idempotency keys", null, lookUpForm, result);
}
