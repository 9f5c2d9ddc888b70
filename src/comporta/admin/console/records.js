// The card that shows an account's usage records, either one by one or as sums.

import { get } from "./api.js";
import { badge, card, fill, h, note, routeWithCases, table } from "./elements.js";
import { day, duration, moment, number } from "./format.js";
import { dayField, field, form, select } from "./forms.js";
import { longTable } from "./long_table.js";
import { amount } from "./statement_cells.js";

const GROUP_TITLES = { day: "Day", api_key: "API key", user: "User", route: "Route", case: "Model or case" };
// Each value lists the groupings that get a table.
const CHOICES = [
  ["api_key case", "By API key and by model"],
  ["day", "By day"],
  ["api_key", "By API key"],
  ["case", "By model or case"],
  ["user", "By user"],
  ["route", "By route"],
  ["", "Each charge"],
];
const RECORD_TITLES = ["When", "Request", "Route", "API key", "User", "Charge"];
const NO_RECORDS = "There are no records on those days.";
const NO_CASES = 'A record names its model only if its route has cases, with choose_by = "body.model".';
// A large account's records take seconds to sum. With more than this many, the card waits to be asked.
const MOST_SUMMED_UNASKED = 5000;

export function recordsOffCard({ unrecorded_quotas: quotas }) {
  const purpose = "Records are off. They show an account's use by API key and by model, and each charge.";
  return card("Usage records", null, h("p", {}, purpose), howToKeepRecords(quotas));
}

function howToKeepRecords(quotas) {
  const setting = h("code", {}, 'keep_records = "35d"');
  if (!quotas.length) return note(["To turn them on, give a quota a unit and ", setting, " in the policy."]);
  const tables = h("code", {}, quotas.map((quota) => `[quotas.${quota}]`).join(", "));
  return note(["To turn them on, add ", setting, " under ", tables, " in the policy. They begin then."]);
}

// Returns the card as `element`, and a function `showDays(from, to)` that scrolls to those days' sums.
// The card starts with the account's current month. The page's refresh leaves it alone.
export function recordsCard(accountQuery, { unrecorded_quotas: unrecorded, records_kept_for: keptFor }) {
  const result = h("div.long-table");
  // Each read and each edit of the form starts a new turn. An answer from an earlier turn is dropped.
  let latestTurn = 0;

  function startTurn() {
    latestTurn += 1;
    return latestTurn;
  }

  async function readApiKeyNames() {
    const { api_keys } = await get("account/keys", { name: accountQuery.name });
    return new Map(api_keys.map(({ id, name }) => [id, name]));
  }

  async function showSums(query, groupings) {
    const turn = startTurn();
    const readSums = (by) => get("account/records/sums", { ...query, by }, { patient: true });
    const [names, ...sums] = await Promise.all([readApiKeyNames(), ...groupings.map(readSums)]);
    if (turn !== latestTurn) return;
    const hasRecords = sums.some(({ rows }) => rows.length > 0);
    const tables = () => groupings.map((by, index) => sumsTable(by, sums[index].rows, names));
    fill(result, hasRecords ? tables() : note(NO_RECORDS));
  }

  async function showRecords(query, after) {
    const turn = startTurn();
    const readRecords = get("account/records", { ...query, after });
    const [names, { records, next }] = await Promise.all([readApiKeyNames(), readRecords]);
    if (turn !== latestTurn) return;
    const nextPageForm = next && form("Later charges", () => showRecords(query, next));
    const rows = records.map((record) => recordRow(record, names));
    fill(result, table(RECORD_TITLES, rows, NO_RECORDS), nextPageForm);
  }

  function submit(values) {
    const query = { ...accountQuery };
    for (const bound of ["from", "to"]) {
      if (values.get(bound)) query[bound] = values.get(bound);
    }
    const by = values.get("by");
    fill(result, note("Reading the records…"));
    const shown = by ? showSums(query, by.split(" ")) : showRecords(query, "");
    return shown.catch((error) => {
      fill(result);
      throw error;
    });
  }

  function setDays(from, to) {
    lookUpForm.elements.from.value = from;
    lookUpForm.elements.to.value = to;
  }

  async function showCurrentMonth() {
    const { rows } = await get("statement", { account: accountQuery.name });
    // The operator has used the form meanwhile.
    if (latestTurn > 0) return;
    const [{ from, to }] = rows;
    setDays(from, to);
    const query = { ...accountQuery, from, to, at_most: MOST_SUMMED_UNASKED };
    await showSums(query, lookUpForm.elements.by.value.split(" "));
  }

  function showDays(from, to) {
    setDays(from, to);
    lookUpForm.requestSubmit();
    element.focus({ preventScroll: true });
    element.scrollIntoView();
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
  const gaps = unrecorded.length > 0
    && [note(`There are no records of ${unrecorded.join(", ")}.`), howToKeepRecords(unrecorded)];
  const element = card("Usage records", null, lookUpForm, result, expiryNote(keptFor), gaps);
  showCurrentMonth().catch((error) => {
    // Only the card's own first read has started a turn, or the operator has moved on.
    if (latestTurn <= 1) fill(result, note(`${error.message} Press Show to sum them.`));
  });
  return { element, showDays };
}

// A statement outlives its records, so their sums can be lower than the statement's.
function expiryNote(keptFor) {
  const inWords = ([quota, seconds]) => `Records of ${quota} are kept for ${duration(seconds)}. `;
  return note([Object.entries(keptFor).map(inWords), "Older use is in the statement, but not here."]);
}

const textOrNone = (value) => (value === null ? note("none") : h("bdi", {}, value));

function apiKeyCell(id, names) {
  if (id === null) return note("none");
  return [names.get(id) && h("div", {}, h("bdi", {}, names.get(id))), h("code", {}, id)];
}

// Days come in their own order. In any other table, the largest amount comes first.
function sumsTable(by, sums, apiKeyNames) {
  function groupCell(value) {
    if (by === "day") return day(value);
    return by === "api_key" ? apiKeyCell(value, apiKeyNames) : textOrNone(value);
  }

  const itemOf = (sum) => ({
    words: [sum[by], by === "day" ? day(sum.day) : apiKeyNames.get(sum.api_key), sum.quota],
    rank: by === "day" ? 0 : sum.amount,
    cells: () => [groupCell(sum[by]), sum.quota, ...[sum.amount, sum.estimated, sum.charges].map(amount)],
  });
  const title = GROUP_TITLES[by];
  const list = longTable([title, "Quota", "Amount", "Estimated", "Charges"], `Filter: ${title}`);
  list.show(sums.map(itemOf).sort((a, b) => b.rank - a.rank));
  const hasNoCases = by === "case" && sums.every((sum) => sum.case === null);
  return h("div.sums", { role: "group", ariaLabel: title }, list.element, hasNoCases && note(NO_CASES));
}

function recordRow(record, apiKeyNames) {
  const charge = `${number(record.amount)} (${record.quota}) `;
  return [
    moment(record.at),
    textOrNone(record.request_id),
    routeWithCases(textOrNone(record.route), record.case ? [record.case] : []),
    apiKeyCell(record.api_key_id, apiKeyNames),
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
