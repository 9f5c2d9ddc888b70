// The card of an account's overrides, with a row for each limit and quota that it may override.

import { dialogButton } from "./dialogs.js";
import { card, h, note } from "./elements.js";
import { localInputValue, moment } from "./format.js";
import { endField, endOf, field, input, select } from "./forms.js";
import { longTable } from "./long_table.js";
import { placesOf, wordsOf } from "./other_limits.js";

// `member` is the name under which a plan and an account keep their rates of this kind.
const LIMITS = { kind: "limit", member: "limits", exampleRate: "120/minute" };
const QUOTAS = { kind: "quota", member: "quotas", exampleRate: "200/day" };

// Returns the card as `element`, and a function `show` that takes the account and its other limits.
export function overridesCard(plans, refresh) {
  const list = longTable(["Allowance", "Plan's", "Override", "Actions"], "Filter by name, route or case");
  return {
    element: card("Overrides", null, list.element),
    show: (account, otherLimits) => list.show(overrideItems(account, otherLimits, plans, refresh)),
  };
}

function overrideItems(account, otherLimits, plans, refresh) {
  const ofRoutes = otherLimits.filter(({ routes }) => routes.length);
  const routeLimitsByName = Map.groupBy(ofRoutes, ({ name }) => name);
  const planNamed = (name) => plans.find((each) => each.name === name);
  // If the policy no longer has the account's plan, the default plan applies.
  const plan = planNamed(account.plan) ?? planNamed("default");

  function itemsOf(group, overridableNames) {
    // An override from an earlier plan gets a row too, so that the operator can remove it.
    const names = new Set([...overridableNames, ...Object.keys(account[group.member])]);
    return [...names].map((name) => {
      const routeLimits = (group === LIMITS && routeLimitsByName.get(name)) || [];
      return {
        words: [name, ...routeLimits.flatMap(wordsOf)],
        // Overrides in force come first, and then the plan's own limits and quotas.
        rank: Object.hasOwn(account[group.member], name) ? 2 : Number(!routeLimits.length),
        cells: () => row(group, name, overridableNames.includes(name), routeLimits),
      };
    });
  }

  function row(group, name, isOverridable, routeLimits) {
    const stack = account.overrides.filter((each) => each.kind === group.kind && each.name === name);
    const target = { ...group, account: account.name, name, stack, limitCount: routeLimits.length };
    const planRate = plan[group.member][name] ?? "each route's own";
    const buttons = [
      isOverridable && overrideButton(target, refresh),
      isOverridable && stack.length > 0 && changeButton(target, refresh),
      stack.length > 0 && removeButton(target, refresh),
    ];
    return [
      [name, placesNote(routeLimits)],
      isOverridable ? planRate : "not in this plan, so it has no effect",
      // The override in force comes first. Each later one comes back when the one before it ends.
      stack.toReversed().map(describeOverride).join(", then "),
      h("div.actions", {}, buttons),
    ];
  }

  const limitItems = itemsOf(LIMITS, [...account.overridable_limits, ...account.overridable_route_limits]);
  return [...limitItems, ...itemsOf(QUOTAS, Object.keys(plan.quotas))];
}

// A target is one limit or quota of an account. Its `stack` has its overrides, with the one in force last.
const titleOf = ({ kind, name, account }) => `the ${kind} ${name} of “${account}”`;

const rateFieldOf = ({ member, name }) => `${member}.${name}`;

function requestFor(target, rate, otherMembers) {
  const body = { [target.member]: { [target.name]: rate }, ...otherMembers };
  const seen = { [rateFieldOf(target)]: target.stack };
  return { method: "PATCH", path: "account", query: { name: target.account }, body, seen };
}

function rateFields(target) {
  const rate = input(rateFieldOf(target), { required: true, placeholder: `such as ${target.exampleRate}` });
  return [field("Rate", rate), endField("Ends", "overrides_end_at")];
}

// Returns a field whose value is a place in the stack, or is empty for the choice that `allLabel` names.
function choiceField({ stack }, allLabel) {
  const choices = stack.map((each, place) => [String(place), describeOverride(each)]).reverse();
  const element = field("Which override", select("place", allLabel ? [...choices, ["", allLabel]] : choices));
  return Object.assign(element, { hidden: stack.length === 1 });
}

function overrideButton(target, refresh) {
  const reach = target.limitCount > 1 ? ` That covers all ${target.limitCount} limits of that name.` : "";
  return dialogButton({
    label: "Override",
    question: `Override ${titleOf(target)}.${reach}`,
    makeFields: () => rateFields(target),
    mainField: rateFieldOf(target),
    request(values) {
      const end = { overrides_end_at: endOf(values, "overrides_end_at") };
      return requestFor(target, values.get(rateFieldOf(target)), end);
    },
    refresh,
  });
}

function changeButton(target, refresh) {
  return dialogButton({
    label: "Change",
    question: `Change one override of ${titleOf(target)}.`,
    makeFields() {
      const fields = [choiceField(target), ...rateFields(target)];
      const [choice, rate, end] = fields.map((each) => each.querySelector("select, input"));
      choice.oninput = () => {
        rate.value = target.stack[choice.value].rate;
        end.value = localInputValue(target.stack[choice.value].ends_at);
      };
      choice.oninput();
      return fields;
    },
    request(values) {
      const { ends_at } = target.stack[values.get("place")];
      const members = { replacing: ends_at };
      // The field has no seconds, so an end that the operator has left alone is not sent.
      if (values.get("overrides_end_at") !== localInputValue(ends_at)) {
        members.overrides_end_at = endOf(values, "overrides_end_at");
      }
      return requestFor(target, values.get(rateFieldOf(target)), members);
    },
    refresh,
  });
}

function removeButton(target, refresh) {
  return dialogButton({
    label: "Remove",
    question: `Remove an override of ${titleOf(target)}?`,
    makeFields: () => target.stack.length > 1 && choiceField(target, "All of them"),
    request(values) {
      const chosen = target.stack[values.get("place") ?? 0];
      return requestFor(target, null, chosen && { replacing: chosen.ends_at });
    },
    refresh,
  });
}

// An override replaces every limit that has its name, so the row says which those are.
function placesNote(routeLimits) {
  if (routeLimits.length > 1) return note(`${routeLimits.length} limits have this name`);
  return routeLimits.map((limit) => h("div.note", {}, placesOf(limit)));
}

const describeOverride = ({ rate, ends_at }) => (ends_at ? `${rate} until ${moment(ends_at)}` : rate);
