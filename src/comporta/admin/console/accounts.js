// The page that lists and finds accounts.

import { get, refresher, session } from "./api.js";
import { accountLink, address, badge, card, fill, h, pager, table } from "./elements.js";
import { moment } from "./format.js";
import { searchBox } from "./forms.js";
import { newAccountCard } from "./new_account.js";

export const stateBadge = ({ suspended }) =>
  suspended ? badge("suspended", "bad") : badge("active", "good");

export async function accountsPage({ search = "", after = "", before = "" }) {
  const { plans } = await get("plans");
  const list = h("div");
  let query = { search, after, before };

  const refresh = refresher(
    () => get("accounts", { ...query, order: "natural" }),
    (page) => fill(list, accountsTable(page, query), accountsPager(page, query)),
  );

  const nameSearch = searchBox(search, (text) => {
    query = { search: text };
    history.replaceState(null, "", address("accounts", query));
    refresh().catch((error) => fill(list, h("p.error", {}, error.message)));
  });

  const content = [session.mayChange && newAccountCard(plans), card("Accounts", nameSearch, list)];
  return { title: "Accounts", refresh, content };
}

function accountsTable({ accounts }, { search }) {
  const row = (account) => [
    accountLink(account.name),
    account.plan,
    [account.effective_limit, account.overrides.length > 0 && badge("override")],
    stateBadge(account),
    moment(account.created_at),
  ];
  const emptyText = search ? "No account's name holds that." : "There are no accounts here.";
  return table(["Account", "Plan", "Limit", "State", "Created"], accounts.map(row), emptyText);
}

function accountsPager({ accounts, previous, next }, { search, after, before }) {
  // An old link can lead to a page that has become empty. That page still needs a way back.
  const isStranded = !accounts.length && (after || before);
  return pager("accounts", {
    "First page": (previous || isStranded) && { search },
    "Previous page": previous && { search, before: previous },
    "Next page": next && { search, after: next },
  });
}
