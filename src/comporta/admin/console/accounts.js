// The page that lists and finds accounts.

import { get, refresher, session } from "./api.js";
import { accountLink, address, badge, card, fill, h, pager, table } from "./elements.js";
import { moment } from "./format.js";
import { input } from "./forms.js";
import { newAccountCard } from "./new_account.js";

// The search starts once the operator has stopped typing for this long.
const TYPING_PAUSE_MS = 200;

export const stateBadge = ({ suspended }) =>
  suspended ? badge("suspended", "bad") : badge("active", "good");

export async function accountsPage({ search = "", after = "", before = "" }) {
  const { plans } = await get("plans");
  const list = h("div");
  let query = { search, after, before };
  let typingTimer;

  const refresh = refresher(
    () => get("accounts", { ...query, order: "natural" }),
    (page) => fill(list, accountsTable(page, query), accountsPager(page, query)),
  );

  function runSearch() {
    // The operator may have gone to another page during the pause.
    if (!searchBox.isConnected) return;
    query = { search: searchBox.value };
    history.replaceState(null, "", address("accounts", query));
    refresh().catch((error) => fill(list, h("p.error", {}, error.message)));
  }

  const searchBox = input("search", {
    type: "search",
    value: search,
    placeholder: "Search by name",
    ariaLabel: "Search by name",
    oninput() {
      clearTimeout(typingTimer);
      typingTimer = setTimeout(runSearch, TYPING_PAUSE_MS);
    },
  });

  const content = [session.mayChange && newAccountCard(plans), card("Accounts", searchBox, list)];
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
