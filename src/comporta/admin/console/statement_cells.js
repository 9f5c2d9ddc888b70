// The cells that every table of statements has.

import { badge, h, note } from "./elements.js";
import { day, moment, number } from "./format.js";

export const AMOUNTS = ["used", "included", "credits", "overage", "estimated"];
export const AMOUNT_TITLES = ["Used", "Included", "Credits", "Overage", "Estimated"];
export const AMOUNTS_NOTE =
  "Used is the sum of Included, Credits and Overage. Estimated is the part of Used that no answer reported.";

export const amount = (value) => h("span.amount", {}, number(value));

export const amountCells = (row) => AMOUNTS.map((name) => amount(row[name]));

export const quotaCell = ({ quota, unit }) => [quota, unit && unit !== quota && note(`in ${unit}`)];

// An account's time zone is named unless it is `usualZone`.
export function monthCell({ from, to, timezone, final, final_at }, usualZone) {
  return [
    h("span.amount", {}, `${day(from)} to ${day(to)}`),
    " ",
    final ? badge("final", "good") : badge("open"),
    timezone !== usualZone && note(`in ${timezone}`),
    !final && note(`final on ${moment(final_at)}`),
  ];
}
