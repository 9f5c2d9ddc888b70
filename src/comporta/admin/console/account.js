// The page of one account: what it has used, its traffic, its settings and its API keys.

import { stateBadge } from "./accounts.js";
import { planChoices } from "./new_account.js";
import { call, get, refreshAfterChange, refresher } from "./api.js";
import { apiKeysCard } from "./api_keys.js";
import { billingCard } from "./billing.js";
import { allowanceName, daysChart, gauge, trafficChart } from "./charts.js";
import { address, card, fill, h, note, tabs } from "./elements.js";
import { duration, number } from "./format.js";
import { checkbox, dialogButton, field, input, select, settingsForm } from "./forms.js";
import { idempotencyCard } from "./idempotency_keys.js";
import { otherLimitsCard } from "./other_limits.js";
import { overridesCard } from "./overrides.js";
import { pricesCard } from "./prices.js";
import { recordsCard } from "./records.js";
import { refusalsCard } from "./refusals.js";

export async function accountPage({ name: nameInAddress = "", environment = "live" }) {
  const [{ name, external }, policy] = await Promise.all([
    get("account", { name: nameInAddress }),
    get("plans"),
  ]);
  const query = { name, environment };

  // Each refresh draws into these elements.
  const summary = h("div.summary");
  const allowances = h("div");
  const hourChart = h("div");
  const monthChart = h("div");
  const quotaCharts = h("div.grid");

  const refresh = refresher(read, draw);
  const refusals = refusalsCard(query);
  const otherLimits = otherLimitsCard();
  const overrides = overridesCard(policy.plans, changeAccount);
  const prices = pricesCard(query);
  const apiKeys = apiKeysCard(query, policy);
  // The sandbox is not billed.
  const billing = environment === "live" ? billingCard(name, policy, refresh) : null;
  const settings = accountSettings(policy.plans, changeAccount);

  // The first five results go to `draw`. The cards after them draw themselves.
  function read() {
    return Promise.all([
      readAccountAndPrices(),
      get("account/usage", query),
      get("account/traffic", { ...query, span: "1h" }),
      get("account/traffic", { ...query, span: "30d" }),
      get("account/limits", query),
      apiKeys.refresh(),
      billing?.refresh(),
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
    otherLimits.show(limits);
    overrides.show(account, limits);
    settings.show(account);
  }

  async function changeAccount(changes) {
    const account = await call("PATCH", "account", { name }, changes);
    await refreshAfterChange(refresh);
    return account;
  }

  const resetButton = dialogButton({
    label: "Reset",
    question: "Give back what this account has used of the limits in this card?"
      + " Its other limits keep their counts.",
    makeFields() {
      // The page draws one chart for each quota.
      const hasQuotas = quotaCharts.childElementCount > 0;
      return hasQuotas && checkbox("And of its quotas in the current period", { name: "quotas" });
    },
    async submit(values) {
      await call("POST", "account/reset", query, { quotas: values.has("quotas") });
      await refresh();
    },
  });

  const addressIn = (choice) => address("account", { name, environment: choice });
  const environmentTabs = policy.sandbox && tabs(["live", "sandbox"], environment, addressIn);
  const heading = h("div", {}, h("h1", {}, h("bdi", {}, name)), summary);
  const auditLink = h("a", { href: address("audit", { account: name }) }, "Its changes");
  const externalNote = external
    && note("The application names this account. Where it states a plan, that plan holds.");

  return {
    title: name,
    live: true,
    refresh,
    content: [
      h("div.heading", {}, heading, environmentTabs),
      h("div.grid", {}, [
        card("Limits and quotas", resetButton, allowances),
        card("Last hour", null, hourChart),
      ]),
      refusals.element,
      otherLimits.element,
      card("Settings", h("div.actions", {}, auditLink, deleteButton(name)), externalNote, settings.element),
      overrides.element,
      prices.element,
      billing?.element,
      policy.keeps_records && recordsCard(query),
      apiKeys.element,
      idempotencyCard(query),
      card("Last 30 days", null, monthChart, quotaCharts),
    ],
  };
}

function allowanceBlock(allowance) {
  const resets = note(`resets in ${duration(allowance.reset_after)}`);
  const heading = h("div.heading", {}, h("span", {}, allowanceName(allowance)), resets);
  return h("div.allowance", {}, heading, gauge(allowance), remainderNote(allowance));
}

function remainderNote({ remaining, credits, overage }) {
  const parts = [];
  if (remaining !== null) parts.push(`${number(remaining)} left`);
  if (credits !== null) {
    parts.push(credits < 0 ? `${number(-credits)} owed` : `${number(credits)} in credits`);
  }
  if (overage !== null) parts.push(`${number(overage)} of overage used`);
  return note(parts.join(", "));
}

// Returns the form of an account's settings as `element`, and a function `show` that brings it up to date.
function accountSettings(plans, changeAccount) {
  const planSelect = select("plan", planChoices(plans));

  // The form shows only a plan that an operator set. An empty value leaves the plan to the application.
  function formValuesOf(account) {
    return { ...account, plan: account.plan_source === "operator" ? account.plan : "" };
  }

  // The form's values are text. In the admin API, null removes a setting.
  async function save(edited) {
    const changes = { ...edited };
    if ("plan" in edited) changes.plan = edited.plan || null;
    if ("timezone" in edited) changes.timezone = edited.timezone.trim() || null;
    if (edited.billing_day) changes.billing_day = Number(edited.billing_day);
    return formValuesOf(await changeAccount(changes));
  }

  function addPlanIfMissing(value, label) {
    const isOffered = [...planSelect.options].some((option) => option.value === value);
    if (!isOffered) planSelect.append(h("option", { value }, label));
  }

  const settings = settingsForm(
    save,
    field("Plan", planSelect),
    field("Time zone", input("timezone", { placeholder: "the policy's" })),
    field("Billing day", input("billing_day", { type: "number", min: 1, max: 31, required: true })),
    checkbox("Suspended", { name: "suspended" }),
  );

  function show(account) {
    const operatorSetPlan = account.plan_source === "operator";
    if (account.external || !operatorSetPlan) addPlanIfMissing("", "The application's");
    // The account's plan is missing from the choices only if the policy no longer has it.
    if (operatorSetPlan) addPlanIfMissing(account.plan, `${account.plan} (gone, so default applies)`);
    settings.show(formValuesOf(account));
  }

  return { element: settings.element, show };
}

function deleteButton(name) {
  const tidy = (text) => text.trim().normalize();
  return dialogButton({
    label: "Delete",
    question: "Delete this account, with its API keys and stored answers? Its recorded use and credits stay."
      + " While they do, its name is refused until you restore it, and its API keys never come back.",
    makeFields: () => field("Type its name to confirm", input("name", { required: true })),
    async submit(values) {
      if (tidy(values.get("name")) !== tidy(name)) throw new Error("That is not this account's name.");
      await call("DELETE", "account", { name });
      location.hash = address("accounts");
    },
  });
}
