// The page of one account: what it has used, its traffic, its settings, its bills and its API keys.

import { statementCard } from "./account_statement.js";
import { stateBadge } from "./accounts.js";
import { get, refresher } from "./api.js";
import { apiKeysCard } from "./api_keys.js";
import { allowanceName, daysChart, gauge, trafficChart } from "./charts.js";
import { balanceWarnings, creditsCard } from "./credits.js";
import { dialogButton } from "./dialogs.js";
import { address, card, fill, h, note, redraw, tabs } from "./elements.js";
import { duration, number } from "./format.js";
import { checkbox, field, fieldError, input } from "./forms.js";
import { idempotencyCard } from "./idempotency_keys.js";
import { otherLimitsCard } from "./other_limits.js";
import { overridesCard } from "./overrides.js";
import { pricesCard } from "./prices.js";
import { recordsCard, recordsOffCard } from "./records.js";
import { refusalsCard } from "./refusals.js";
import { settingsForm } from "./settings.js";

export async function accountPage({ name: nameInAddress = "", environment = "live" }) {
  const [{ name, external }, policy] = await Promise.all([
    get("account", { name: nameInAddress }),
    get("plans"),
  ]);
  const query = { name, environment };

  // Each refresh draws into these elements.
  const summary = h("div.summary");
  const warnings = h("div.warnings");
  const allowances = h("div");
  const hourChart = h("div");
  const monthChart = h("div");
  const quotaCharts = h("div.grid");

  const refresh = refresher(read, draw);
  const refusals = refusalsCard(query);
  const otherLimits = otherLimitsCard();
  const overrides = overridesCard(policy.plans, refresh);
  const prices = pricesCard(query);
  const apiKeys = apiKeysCard(query, policy);
  const records = policy.keeps_records ? recordsCard(query, policy) : null;
  // The sandbox is not billed.
  const statement = environment === "live" ? statementCard(name, policy, records?.showDays) : null;
  const credits = environment === "live" ? creditsCard(name, policy.sold_quotas, refresh) : null;
  const daysNote = h("p.note");
  const daysCard = card("Use by day", null, quotaCharts, daysNote);
  const settings = settingsForm(name, policy.plans, refresh);

  // The first five results go to `draw`. The cards after them draw themselves.
  function read() {
    return Promise.all([
      readAccountAndPrices(),
      get("account/usage", query),
      get("account/traffic", { ...query, span: "1h" }),
      get("account/traffic", { ...query, span: "30d" }),
      get("account/limits", query),
      apiKeys.refresh(),
      statement?.refresh(),
      credits?.refresh(),
      refusals.refresh(),
    ]);
  }

  async function readAccountAndPrices() {
    const account = await get("account", { name });
    await prices.refresh(account.plan);
    return account;
  }

  function draw([account, usage, hourTraffic, monthTraffic, { limits }]) {
    fill(summary, stateBadge(account), note(`${account.plan} plan, ${account.effective_limit}`));
    fill(allowances, usage.allowances.map(allowanceBlock));
    fill(hourChart, trafficChart(hourTraffic));
    fill(monthChart, trafficChart(monthTraffic));
    fill(quotaCharts, Object.entries(usage.days).map(([quota, counts]) => daysChart(quota, counts)));
    redraw(daysNote, new Text(`These are the last 30 days, in the account's time zone (${usage.timezone}).`));
    daysCard.hidden = !quotaCharts.childElementCount;
    redraw(warnings, balanceWarnings(usage.allowances));
    credits?.showBalances(usage.allowances);
    otherLimits.show(limits);
    overrides.show(account, limits);
    settings.show(account);
  }

  const resetButton = dialogButton({
    label: "Reset",
    question: `Give back what “${name}” has used of the limits in this card?`,
    makeFields() {
      // The page draws one chart for each quota.
      const hasQuotas = quotaCharts.childElementCount > 0;
      return hasQuotas && checkbox("And of its quotas in the current period", { name: "quotas" });
    },
    request(values) {
      return { method: "POST", path: "account/reset", query, body: { quotas: values.has("quotas") } };
    },
    refresh,
  });

  const addressIn = (choice) => address("account", { name, environment: choice });
  const environmentTabs = policy.sandbox && tabs(["live", "sandbox"], environment, addressIn);
  const heading = h("div", {}, h("h1", {}, h("bdi", {}, name)), summary);
  const auditLink = h("a", { href: address("audit", { account: name }) }, "Its changes");
  const settingsActions = h("div.actions", {}, auditLink, deleteButton(name, refresh));
  const externalNote = external
    && note("The application names this account. Where it states a plan, that plan holds.");

  return {
    title: name,
    live: true,
    refresh,
    content: [
      h("div.heading", {}, heading, environmentTabs),
      warnings,
      h("div.grid", {}, [
        card("Limits and quotas", resetButton, allowances),
        card("Last hour", null, hourChart),
      ]),
      refusals.element,
      otherLimits.element,
      card("Settings", settingsActions, externalNote, settings.element),
      overrides.element,
      prices.element,
      statement?.element,
      credits?.element,
      daysCard,
      records?.element ?? recordsOffCard(policy),
      apiKeys.element,
      idempotencyCard(query),
      card("Last 30 days", null, monthChart),
    ],
  };
}

function allowanceBlock(allowance) {
  const resets = note(`resets in ${duration(allowance.reset_after)}`);
  const heading = h("div.heading", {}, h("span", {}, allowanceName(allowance)), resets);
  const { remaining, capacity, parts } = allowance;
  const left = parts ? "left in all" : "left";
  const remainder = remaining !== null && capacity > 0 && note(`${number(remaining)} ${left}`);
  return h("div.allowance", {}, heading, gauge(allowance), remainder);
}

function deleteButton(name, refresh) {
  const tidy = (text) => text.trim().normalize();
  return dialogButton({
    label: "Delete",
    question: `Delete the account “${name}”?`,
    makeFields: () => field("Type its name to confirm", input("name")),
    request: () => ({ method: "DELETE", path: "account", query: { name } }),
    check(values) {
      const isSame = tidy(values.get("name")) === tidy(name);
      if (!isSame) throw fieldError("name", "That is not this account's name.");
    },
    refresh,
    done() {
      location.hash = address("accounts");
    },
  });
}
