// Builds the page from nodes. A string always becomes text, never markup.

export function h(tag, properties = {}, ...children) {
  const [name, ...classes] = tag.split(".");
  const element = Object.assign(document.createElement(name), properties);
  if (classes.length) element.classList.add(...classes);
  return fill(element, ...children);
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

export const address = (page, parameters = {}) => `#${page}?${new URLSearchParams(parameters)}`;

export const accountLink = (name, more = {}) =>
  h("a", { href: address("account", { name, ...more }) }, h("bdi", {}, name));

export const card = (title, aside, ...content) =>
  h("section.card", { ariaLabel: title }, h("div.heading", {}, h("h2", {}, title), aside), content);

export const badge = (text, tone = "plain") => h(`span.badge.${tone}`, {}, text);

export const note = (text) => h("p.note", {}, text);

export const field = (label, control) => h("label.field", {}, h("span", {}, label), control);

export const check = (label, properties) =>
  h("label.check", {}, h("input", { type: "checkbox", ...properties }), label);

export const select = (name, options, chosen) =>
  h("select", { name }, options.map(([value, label]) => h("option", { value, selected: value === chosen }, label)));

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

export function pager(page, parameters, next) {
  const { after, ...rest } = parameters;
  return h("div.pager", {},
    after && h("a", { href: address(page, rest) }, "First page"),
    next && h("a", { href: address(page, { ...rest, after: next }) }, "Next page"));
}

// `submit` gets the form's values. What it returns is shown as a confirmation, and what it throws as an error.
export function form(action, submit, ...fields) {
  const button = h("button", {}, action);
  const outcome = h("p", { role: "status" });
  const onsubmit = async (event) => {
    event.preventDefault();
    button.disabled = true;
    fill(outcome);
    try {
      fill(outcome, await submit(new FormData(event.target))).className = "done";
    } catch (error) {
      fill(outcome, error.message).className = "error";
    }
    button.disabled = false;
  };
  return h("form", { onsubmit, autocomplete: "off" }, h("div.fields", {}, fields), h("div.actions", {}, button, outcome));
}

// A button that asks first, in a dialog with a form of its own.
export function ask(label, question, submit, makeFields = () => []) {
  const onclick = () => {
    const asked = form(label, async (values) => { await submit(values); dialog.close(); }, makeFields());
    const cancel = h("button.quiet", { type: "button", onclick: () => dialog.close() }, "Cancel");
    asked.querySelector("button").after(cancel);
    const dialog = h("dialog", { onclose: () => dialog.remove() }, h("p", {}, question), asked);
    document.querySelector("main").append(dialog);
    dialog.showModal();
  };
  return h("button.quiet", { type: "button", onclick }, label);
}
