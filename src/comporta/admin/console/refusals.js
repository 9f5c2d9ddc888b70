// Shows who was refused in the last seven days, by which limit and on which route. The page of refusals also
// has the blocked addresses and the locks.

import { get } from "./api.js";
import { address, card, fill, h, redraw } from "./elements.js";
import { day } from "./format.js";
import { field, form, input } from "./forms.js";
import { blocksCard } from "./ip_blocks.js";
import { locksCard } from "./locks.js";
import { refusalTables, spanInWords } from "./refusal_tables.js";

const RECENT_SPANS = [["1h", "Last hour"], ["24h", "Last 24 hours"], ["7d", "Last 7 days"]];
const NEAREST_DAYS = ["Today", "Yesterday"];

export async function refusalsPage({ of = "", span = "auto" }) {
  const { guards } = await get("guards");
  const matchNote = h("p.note", { hidden: true });
  // If the operator has looked up an address, the Block dialog starts with that address.
  let shownOrigin = "";
  // A span that the operator has chosen also holds for the next caller that they look up.
  let chosenSpan = span;
  const query = { of, span };

  function onReport({ kind, name }) {
    shownOrigin = kind === "origin" ? name : "";
    if (kind !== "account" || name === query.of) return;
    // Later refreshes ask for the exact name, because a search reads the names of all accounts.
    query.of = name;
    matchNote.hidden = false;
    fill(matchNote, "The account that matches is “", h("bdi", {}, name), "”.");
  }

  function onChoose(choice) {
    chosenSpan = choice;
    history.replaceState(null, "", address("refusals", { of, span: choice }));
  }

  function lookUp(values) {
    location.hash = address("refusals", { of: values.get("of").trim(), span: chosenSpan });
  }

  const label = "Account, address or request id (empty for the most refused)";
  const lookUpForm = form("Look up", lookUp, field(label, input("of", { value: of })));
  lookUpForm.classList.add("inline");

  const refusals = cardWithSpans(query, { above: [lookUpForm, matchNote], onReport, onChoose });
  const blocks = blocksCard(() => shownOrigin);
  const locks = guards.length > 0 && locksCard(guards);
  const shortcuts = h("div.actions", {}, shortcutTo(blocks.element), locks && shortcutTo(locks));
  const refresh = () => Promise.all([refusals.refresh(), blocks.refresh()]);
  const content = [shortcuts, refusals.element, blocks.element, locks];
  return { title: "Refusals", live: true, refresh, content };
}

// Returns the card on an account's page, which has only that account's refusals in one environment.
export const refusalsCard = ({ name, environment }) =>
  cardWithSpans({ of: name, environment, span: "auto" }, { withCaller: false });

// On a phone, even one page of refusals fills a few screens. This button leads to a card below them.
function shortcutTo(target) {
  function onclick() {
    target.focus({ preventScroll: true });
    target.scrollIntoView();
  }
  return h("button.quiet", { type: "button", onclick }, `Go to ${target.ariaLabel}`);
}

// Returns a card of refusals as `element`, and its function `refresh`. The operator can choose its span.
function cardWithSpans(query, { above, withCaller, onReport = () => {}, onChoose = () => {} }) {
  const tables = refusalTables(query, { withCaller, onReport: showSpan });
  const options = (pairs) => pairs.map(([value, label]) => h("option", { value }, label));
  const days = h("optgroup", { label: "One day" });
  const choice = h("select", { ariaLabel: "When", onchange: choose }, options(RECENT_SPANS), days);
  const element = card("Refusals", choice, above, tables.element);
  let listedDays = "";
  // This shows if the look-up fails. A caller that is not found has been looked for in all seven days.
  choice.value = query.span === "auto" ? "7d" : query.span;

  function choose() {
    query.span = choice.value;
    onChoose(choice.value);
    tables.restart();
  }

  function showSpan(report) {
    // The list stays on the week once it has fallen back to it. A new refusal must not hide what the operator
    // is reading.
    const hasFallenBack = query.span === "auto" && report.span === "7d";
    if (hasFallenBack && report.refused + report.shadowed > 0) query.span = "7d";
    // The choices are touched only when they change, because the operator may have their list open.
    if (listedDays !== report.days.join()) {
      listedDays = report.days.join();
      fill(days, options(report.days.map((date, index) => [date, NEAREST_DAYS[index] ?? day(date)])));
    }
    if (choice.value !== report.span) choice.value = report.span;
    // A request id is looked for in all seven days.
    choice.hidden = report.kind === "request";
    element.ariaLabel = `Refusals ${spanInWords(report.span)}`;
    redraw(element.querySelector("h2"), new Text(element.ariaLabel));
    onReport(report);
  }

  return { element, refresh: tables.refresh };
}
