// Builds the page from nodes. A string always becomes text, never markup.

export function h(tag, properties = {}, ...children) {
  const [name, ...classes] = tag.split(".");
  const element = Object.assign(document.createElement(name), properties);
  if (classes.length) element.classList.add(...classes);
  return fill(element, ...children);
}

// Whatever had the focus keeps it, though it is drawn anew.
export function fill(element, ...children) {
  const focused = document.activeElement;
  const [held, card] = [element !== focused && element.contains(focused), element.closest("section")];
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  if (held) focusAgain(focused, card);
  return element;
}

// Leaves alone what has not changed, so that a refresh takes away no selection and no click.
export function redraw(element, child) {
  if (!element.firstChild?.isEqualNode(child)) fill(element, child);
}

export function focusAgain(old, card) {
  const identity = (each) => each.title || each.href || each.ariaLabel;
  const twin = [...card?.querySelectorAll(old.tagName) ?? []].find((each) => identity(each) === identity(old));
  (twin ?? card ?? document.querySelector("main")).focus({ preventScroll: true });
}

export const address = (page, parameters = {}) => `#${page}?${new URLSearchParams(parameters)}`;

export const accountLink = (name, more = {}) =>
  h("a", { href: address("account", { name, ...more }) }, h("bdi", {}, name));

export const card = (title, aside, ...content) =>
  h("section.card", { ariaLabel: title, tabIndex: -1 }, h("div.heading", {}, h("h2", {}, title), aside), content);

export const badge = (text, tone = "plain") => h(`span.badge.${tone}`, {}, text);

export const note = (text) => h("p.note", {}, text);

export const tabs = (choices, chosen, addressOf) =>
  h("div.tabs", {}, choices.map((each) =>
    h("a", { href: addressOf(each), ariaCurrent: each === chosen ? "true" : null }, each)));

export function table(titles, rows, empty) {
  if (!rows.length) return note(empty);
  const cell = (content, column) => {
    const element = h("td", {}, h("div", {}, content));
    element.dataset.title = titles[column];  // shown beside the cell on a narrow screen
    return element;
  };
  return h("table", {},
    h("thead", {}, h("tr", {}, titles.map((title) => h("th", { scope: "col" }, title)))),
    h("tbody", {}, rows.map((row) => h("tr", {}, row.map(cell)))));
}

// `links` has the parameters of each link by its label. One with none is left out.
export const pager = (page, links) => h("div.pager", {}, Object.entries(links).map(
  ([label, parameters]) => parameters && h("a", { href: address(page, parameters), title: label }, label)));
