// Finding and creating accounts.

import { call, drawing, get, session } from "./api.js";
import { accountLink, address, badge, card, fill, h, pager, table } from "./elements.js";
import { moment } from "./format.js";
import { ask, field, form, input, select } from "./forms.js";

export const planChoices = (plans) => plans.map(({ name, limits }) => [name, `${name} (${limits.default})`]);

export const stateBadge = ({ suspended }) => (suspended ? badge("suspended", "bad") : badge("active", "good"));

const row = (account) => [
  accountLink(account.name),
  account.plan,
  [account.effective_limit, account.overrides.length > 0 && badge("override")],
  stateBadge(account),
  moment(account.created_at),
];

export async function accounts({ search = "", after = "", before = "" }) {
  const { plans } = await get("plans");
  const list = h("div");
  let query = { search, after, before };

  const refresh = drawing(() => get("accounts", { ...query, order: "natural" }), ({ accounts, previous, next }) => {
    const { search } = query;
    const empty = search ? "No account's name holds that." : "There are no accounts here.";
    fill(list, table(["Account", "Plan", "Limit", "State", "Created"], accounts.map(row), empty), pager("accounts", {
      "First page": (previous || (!accounts.length && (query.after || query.before))) && { search },
      "Previous page": previous && { search, before: previous },
      "Next page": next && { search, after: next },
    }));
  });

  let pause;
  const find = () => {
    if (!box.isConnected) return;  // another page has taken over
    query = { search: box.value };
    history.replaceState(null, "", address("accounts", query));
    refresh().catch((error) => fill(list, h("p.error", {}, error.message)));
  };
  const oninput = () => { clearTimeout(pause); pause = setTimeout(find, 200); };
  const box = input("search", { type: "search", value: search, placeholder: "Search by name", ariaLabel: "Search by name", oninput });

  const create = form("Create account", async (values, doubt) => {
    const { names } = await get("accounts/look-alikes", { name: values.get("name") });
    if (names.length) doubt(`There is already an account named ${names.map((name) => `“${name}”`).join(" and ")}.`);
    const { name } = await call("POST", "accounts", {}, Object.fromEntries(values));
    location.hash = address("account", { name });
  }, field("Name", input("name", { required: true })), field("Plan", select("plan", planChoices(plans), "default")));
  create.classList.add("inline");

  const restore = ask("Restore", "Bring a deleted account back with its settings, use and credits? It gets no API keys.", async (values) => {
    const { name } = await call("POST", "account/restore", { name: values.get("name") });
    location.hash = address("account", { name });
  }, () => field("Name of the deleted account", input("name", { required: true })));

  return { title: "Accounts", refresh, content: [session.mayChange && card("New account", restore, create), card("Accounts", box, list)] };
}
