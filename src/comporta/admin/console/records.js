// The card that shows an account's usage records, either one by one or as sums.

import { get } from "./api.js";
import { badge, card, fill, h, note, routeWithCases, table } from "./elements.js";
import { day, moment, number } from "./format.js";
import { dayField, field, form, select } from "./forms.js";

const GROUP_TITLES = { day: "Day", api_key: "API key", user: "User", route: "Route", case: "Case" };
const CHOICES = [
  ["day", "By day"],
  ["api_key", "By API key"],
  ["user", "By user"],
  ["route", "By route"],
  ["case", "By case"],
  ["", "Each charge"],
];
const RECORD_TITLES = ["When", "Request", "Route", "API key", "User", "Charge"];
const NO_RECORDS = "There are no records on those days.";

// Reading a large account's records takes seconds. So this card reads them only when the operator asks, and
// the page's refresh leaves it alone.
export function recordsCard(accountQuery) {
  const result = h("div");
  // Each read and each edit of the form starts a new turn. An answer from an earlier turn is dropped.
  let latestTurn = 0;

  function startTurn() {
    latestTurn += 1;
    return latestTurn;
  }

  async function showSums(query, by) {
    const turn = startTurn();
    const { rows } = await get("account/records/sums", { ...query, by }, { patient: true });
    if (turn !== latestTurn) return;
    const titles = [GROUP_TITLES[by], "Quota", "Amount", "Estimated", "Charges"];
    fill(result, table(titles, rows.map((sum) => sumRow(sum, by)), NO_RECORDS));
  }

  async function showRecords(query, after) {
    const turn = startTurn();
    const { records, next } = await get("account/records", { ...query, after });
    if (turn !== latestTurn) return;
    const nextPageForm = next && form("Later charges", () => showRecords(query, next));
    fill(result, table(RECORD_TITLES, records.map(recordRow), NO_RECORDS), nextPageForm);
  }

  function submit(values) {
    const query = { ...accountQuery };
    for (const bound of ["from", "to"]) {
      if (values.get(bound)) query[bound] = values.get(bound);
    }
    const by = values.get("by");
    return by ? showSums(query, by) : showRecords(query, "");
  }

  const lookUpForm = form(
    "Show",
    submit,
    field("Records", select("by", CHOICES)),
    dayField("From", "from"),
    dayField("To", "to"),
  );
  // An edit clears the result, which the operator could otherwise take for that of the new choices.
  lookUpForm.addEventListener("input", () => {
    startTurn();
    fill(result);
  });
  return card("Usage records", null, lookUpForm, result);
}

const textOrNone = (value) => (value === null ? note("none") : h("bdi", {}, value));

function sumRow(sum, by) {
  const group = by === "day" ? day(sum.day) : textOrNone(sum[by]);
  return [group, sum.quota, number(sum.amount), number(sum.estimated), number(sum.charges)];
}

function recordRow(record) {
  const charge = `${number(record.amount)} (${record.quota}) `;
  return [
    moment(record.at),
    textOrNone(record.request_id),
    routeWithCases(textOrNone(record.route), record.case ? [record.case] : []),
    textOrNone(record.api_key_id),
    textOrNone(record.user),
    [charge, record.estimated && badge("estimated"), tokensNote(record)],
  ];
}

// Returns a note such as "120 in (100 cached), 30 out", or null if the record has no counts of tokens.
function tokensNote(record) {
  if (record.input === null) return null;
  const cached = record.cached ? ` (${number(record.cached)} cached)` : "";
  return note(`${number(record.input)} in${cached}, ${number(record.output)} out`);
}
