// An account's own limits and quotas, each with its own end.

import { h, table } from "./elements.js";
import { moment } from "./format.js";
import { ask, endField, endOf, field, input } from "./forms.js";

const stated = ({ rate, ends_at }) => (ends_at ? `${rate} until ${moment(ends_at)}` : rate);

export function overridesTable(account, plans, change) {
  const plan = plans.find(({ name }) => name === account.plan) ?? plans.find(({ name }) => name === "default");
  const row = (kind, member, offered) => (name) => {
    const stack = account.overrides.filter((each) => each.kind === kind && each.name === name).reverse();
    const send = async (rate, more) => { await change({ [member]: { [name]: rate }, ...more }); };
    const applies = offered.includes(name);
    return [
      name,
      applies ? plan[member][name] ?? "each route's own" : "not in this plan, so it has no effect",
      stack.map(stated).join(", then "),
      h("div.actions", {},
        applies && ask("Override", `Give this account its own ${kind} for ${name}. What an override with an end covers comes back.`,
          (values) => send(values.get("rate"), { overrides_end_at: endOf(values) }),
          () => [
            field("Rate", input("rate", { value: stack[0]?.rate ?? "", required: true, placeholder: `such as ${kind === "limit" ? "120/minute" : "200/day"}` })),
            endField("Ends", stack[0]?.ends_at),
          ]),
        stack.length > 0 && ask("Remove", `Go back to the plan's ${kind} for ${name}?`, () => send(null))),
    ];
  };
  const rows = (kind, member, offered) =>
    [...new Set([...offered, ...Object.keys(account[member])])].map(row(kind, member, offered));
  const limits = [...account.overridable_limits, ...account.overridable_route_limits];
  return table(["Allowance", "Plan's", "Override", "Actions"],
    [...rows("limit", "limits", limits), ...rows("quota", "quotas", Object.keys(plan.quotas))]);
}
