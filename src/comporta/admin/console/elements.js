// Builds the page from DOM nodes. A string always becomes text, and never markup.

import { moment } from "./format.js";

const MOST_CASES_NAMED = 3;
const QUOTED_OR_INSTANT = /(“[^”]*”|\d{4}-\d\d-\d\dT[\d:]{8}Z)/;

// Creates an element. For example, h("p.note", { title: "Hi" }, "Hello") is a <p> with the class "note".
export function h(tagAndClasses, properties = {}, ...children) {
  const [tag, ...classes] = tagAndClasses.split(".");
  const element = Object.assign(document.createElement(tag), properties);
  if (classes.length) element.classList.add(...classes);
  return fill(element, ...children);
}

// Replaces the element's children, and returns the element. Arrays are flattened. False, null and empty
// children are left out, so `condition && child` adds a child only if the condition holds.
// If one of the old children had the focus, the focus moves to its replacement.
export function fill(element, ...children) {
  const focused = document.activeElement;
  const heldFocus = element !== focused && element.contains(focused);
  const enclosingCard = element.closest("section");
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  if (heldFocus) focusReplacement(focused, enclosingCard);
  return element;
}

// Replaces the element's only child, unless the new child is equal to it. Replacing an unchanged child on
// each refresh would clear the text that the operator has selected, and could swallow a click.
export function redraw(element, child) {
  if (!element.firstChild?.isEqualNode(child)) fill(element, child);
}

// Focuses the control that took the place of `old` when its card was drawn again. That control has the same
// tag, and the same title, link or label. If the card has no such control, the card itself gets the focus.
export function focusReplacement(old, enclosingCard) {
  const identityOf = (control) => control.title || control.href || control.ariaLabel;
  const candidates = enclosingCard ? [...enclosingCard.querySelectorAll(old.tagName)] : [];
  const replacement = candidates.find((control) => identityOf(control) === identityOf(old));
  const target = replacement ?? enclosingCard ?? document.querySelector("main");
  target.focus({ preventScroll: true });
}

// Returns the link to a page of the console, such as "#account?name=acme".
export const address = (page, parameters = {}) => `#${page}?${new URLSearchParams(parameters)}`;

// The <bdi> keeps a name in a right-to-left script from reordering the text around it.
export const accountLink = (name, parameters = {}) =>
  h("a", { href: address("account", { name, ...parameters }) }, h("bdi", {}, name));

// `aside` is shown beside the title, and may be null.
export function card(title, aside, ...content) {
  const heading = h("div.heading", {}, h("h2", {}, title), aside);
  return h("section.card", { ariaLabel: title, tabIndex: -1 }, heading, content);
}

export const badge = (text, tone = "plain") => h(`span.badge.${tone}`, {}, text);

export const sandboxBadge = (environment) => environment === "sandbox" && badge("sandbox");

export const note = (text) => h("p.note", {}, text);

// Returns the pieces of a sentence from the admin API, with its instants in the browser's time zone.
// Text in curly quotes is a name that somebody typed, so it stays as it is even if it looks like an instant.
export function sentence(text) {
  return text.split(QUOTED_OR_INSTANT).map((piece, index) => {
    // `split` puts what the pattern matched at the odd places.
    if (index % 2 === 0) return piece;
    if (piece.startsWith("“")) return h("bdi", {}, piece);
    return Number.isNaN(Date.parse(piece)) ? piece : moment(piece);
  });
}

// Returns a route's name, with the names of the first few of `cases` under it.
export function routeWithCases(route, cases = []) {
  const named = cases.slice(0, MOST_CASES_NAMED).join(", ");
  const others = cases.length > MOST_CASES_NAMED ? ` and ${cases.length - MOST_CASES_NAMED} more` : "";
  const label = cases.length > 1 ? "cases" : "case";
  return h("div", {}, route, cases.length > 0 && note(`${label} ${named}${others}`));
}

export function tabs(choices, chosen, addressOf) {
  const tab = (choice) =>
    h("a", { href: addressOf(choice), ariaCurrent: choice === chosen ? "true" : null }, choice);
  return h("div.tabs", {}, choices.map(tab));
}

// Each row is an array of cells. With no rows, `emptyText` is shown in place of the table.
export function table(titles, rows, emptyText) {
  if (!rows.length) return note(emptyText);
  const cell = (content, column) => {
    const element = h("td", {}, h("div", {}, content));
    // On a narrow screen, the style sheet shows this title beside the cell.
    element.dataset.title = titles[column];
    return element;
  };
  const titleCells = titles.map((title) => h("th", { scope: "col" }, title));
  const bodyRows = rows.map((row) => h("tr", {}, row.map(cell)));
  return h("table", {}, h("thead", {}, h("tr", {}, titleCells)), h("tbody", {}, bodyRows));
}

// `links` maps the label of each link to its parameters. A link whose value is falsy is left out.
export function pager(page, links) {
  const link = ([label, parameters]) =>
    parameters && h("a", { href: address(page, parameters), title: label }, label);
  return h("div.pager", {}, Object.entries(links).map(link));
}
