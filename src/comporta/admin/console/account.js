// One account: what it has used, its traffic, its contract and its API keys.

import { planChoices, stateBadge } from "./accounts.js";
import { call, get } from "./api.js";
import { apiKeysCard } from "./api_keys.js";
import { allowanceName, daysChart, gauge, trafficChart } from "./charts.js";
import { address, ask, card, check, field, fill, form, h, note, select, tabs } from "./elements.js";
import { duration, instantOf, localInput } from "./format.js";

export async function account({ name = "", environment = "live" }) {
  const [found, policy] = await Promise.all([get("account", { name }), get("plans")]);
  const [summary, allowances, hour, month, days] = [h("div.summary"), h("div"), h("div"), h("div"), h("div.grid")];

  const summarize = (account) => fill(summary, stateBadge(account), note(`${account.plan} plan, ${account.effective_limit}`));
  const refresh = async () => {
    const query = { name, environment };
    const traffic = (span) => get("account/traffic", { ...query, span });
    const [usage, minutes, dates] = await Promise.all([get("account/usage", query), traffic("1h"), traffic("30d")]);
    fill(allowances, usage.allowances.map((each) => h("div.allowance", {},
      h("div.heading", {}, h("span", {}, allowanceName(each)), note(`resets in ${duration(each.reset_after)}`)),
      gauge(each))));
    fill(hour, trafficChart(minutes));
    fill(month, trafficChart(dates));
    fill(days, Object.entries(usage.days).map(([quota, counts]) => daysChart(quota, counts)));
  };
  const [apiKeys] = await Promise.all([apiKeysCard(name, policy), refresh()]);
  summarize(found);

  const hasQuotas = days.childElementCount > 0;
  const reset = ask("Reset", "Give back what this account has used of its request limits?", async (values) => {
    await call("POST", "account/reset", { name, environment }, { quotas: values.has("quotas") });
    await refresh();
  }, () => hasQuotas && check("And of its quotas in the current period, which lowers its recorded use", { name: "quotas" }));
  const contract = contractForm(found, policy.plans, (changed) => { summarize(changed); return refresh(); });
  const environments = policy.sandbox
    && tabs(["live", "sandbox"], environment, (each) => address("account", { name, environment: each }));

  return {
    title: found.name,
    refresh,
    content: [
      h("div.heading", {}, h("div", {}, h("h1", {}, h("bdi", {}, found.name)), summary), environments),
      h("div.grid", {}, card("Limits and quotas", reset, allowances), card("Last hour", null, hour)),
      card("Plan and override", null, contract),
      apiKeys,
      card("Last 30 days", null, month, days),
    ],
  };
}

function contractForm(account, plans, changed) {
  const quotas = [...new Set([...Object.keys(plans[0].quotas), ...Object.keys(account.quotas)])];
  const choices = planChoices(plans);
  if (!plans.some((plan) => plan.name === account.plan)) choices.push([account.plan, `${account.plan} (gone, so default applies)`]);
  const text = (name, value, placeholder) => h("input", { name, value: value ?? "", placeholder });
  const read = (values) => ({
    plan: values.get("plan"),
    limit: values.get("limit").trim() || null,
    overrides_end_at: instantOf(values.get("overrides_end_at")),
    timezone: values.get("timezone").trim() || null,
    suspended: values.has("suspended"),
    quotas: Object.fromEntries(quotas.map((quota) => [quota, values.get(`quota ${quota}`).trim() || null])),
  });
  const edited = (now, before) =>
    Object.fromEntries(Object.entries(now).filter(([name, value]) => JSON.stringify(value) !== JSON.stringify(before[name])));

  // Only what was edited is sent, so that a stale page undoes nobody else's change.
  const save = async (values) => {
    const now = read(values);
    const change = edited(now, saved);
    if (change.quotas) change.quotas = edited(now.quotas, saved.quotas);
    if (!Object.keys(change).length) return "Nothing has changed.";
    // The end goes with any override, or one that has passed meanwhile would leave the new override endless.
    if (change.limit || change.quotas) change.overrides_end_at = now.overrides_end_at ?? change.overrides_end_at;
    const stored = await call("PATCH", "account", { name: account.name }, change);
    element.elements.overrides_end_at.value = localInput(stored.overrides_end_at);
    saved = read(new FormData(element));
    await changed(stored);
    return "Saved.";
  };
  const element = form("Save", save,
    field("Plan", select("plan", choices, account.plan)),
    field("Limit override", text("limit", account.limit, "such as 120/minute")),
    quotas.map((quota) => field(`${quota} override`, text(`quota ${quota}`, Object.hasOwn(account.quotas, quota) ? account.quotas[quota] : "", "such as 200/day"))),
    field("Overrides end", h("input", { type: "datetime-local", name: "overrides_end_at", value: localInput(account.overrides_end_at) })),
    field("Time zone", text("timezone", account.timezone, "the policy's")),
    check("Suspended", { name: "suspended", checked: account.suspended }));
  let saved = read(new FormData(element));
  return element;
}
