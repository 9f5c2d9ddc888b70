// Finding and creating accounts.

import { call, get } from "./api.js";
import { accountLink, address, badge, card, field, fill, form, h, pager, select, table } from "./elements.js";
import { moment } from "./format.js";

export const planChoices = (plans) => plans.map(({ name, limits }) => [name, `${name} (${limits.default})`]);

export const stateBadge = ({ suspended }) => (suspended ? badge("suspended", "bad") : badge("active", "good"));

const row = (account) => [
  accountLink(account.name),
  account.plan,
  [account.effective_limit, (account.limit || Object.keys(account.quotas).length > 0) && badge("override")],
  stateBadge(account),
  moment(account.created_at),
];

async function listing(parameters) {
  const { accounts, next } = await get("accounts", parameters);
  const empty = parameters.search ? "No account's name holds that." : "There are no accounts yet.";
  return [table(["Account", "Plan", "Limit", "State", "Created"], accounts.map(row), empty), pager("accounts", parameters, next)];
}

export async function accounts({ search = "", after = "" }) {
  const [{ plans }, first] = await Promise.all([get("plans"), listing({ search, after })]);
  const list = h("div", {}, first);

  let pause;
  const find = async () => {
    const search = box.value;
    const found = await listing({ search }).catch((error) => h("p.error", {}, error.message));
    if (search !== box.value || !box.isConnected) return;  // a later search, or another page, has taken over
    history.replaceState(null, "", address("accounts", { search }));
    fill(list, found);
  };
  const oninput = () => { clearTimeout(pause); pause = setTimeout(find, 200); };
  const box = h("input", { type: "search", value: search, placeholder: "Search by name", ariaLabel: "Search by name", oninput });

  const create = form("Create account", async (values) => {
    const { name } = await call("POST", "accounts", {}, Object.fromEntries(values));
    location.hash = address("account", { name });
  }, field("Name", h("input", { name: "name", required: true })), field("Plan", select("plan", planChoices(plans), "default")));
  create.classList.add("inline");

  return { title: "Accounts", content: [card("New account", null, create), card("Accounts", box, list)] };
}
