// Every form and dialog: its fields, its checks, its errors and where the focus goes.

import { session } from "./api.js";
import { fill, focusAgain, h } from "./elements.js";
import { localInput } from "./format.js";

export const field = (label, control) => h("label.field", {}, h("span", {}, label), control);

export const input = (name, properties = {}) =>
  h("input", { name, autocapitalize: "off", spellcheck: false, ...properties });

export const check = (label, properties) =>
  h("label.check", {}, h("input", { type: "checkbox", ...properties }), label);

export const select = (name, options, chosen) =>
  h("select", { name }, options.map(([value, label]) => h("option", { value, selected: value === chosen }, label)));

export const endField = (label, instant) =>
  field(`${label} (empty for never)`, input("end", { type: "datetime-local", value: localInput(instant) }));

export function endOf(values) {
  if (!values.get("end")) return null;
  const end = new Date(values.get("end"));
  if (end <= Date.now()) throw new Error("That time has passed. Choose a later one, or leave it empty.");
  return end.toISOString();
}

class Doubt extends Error {}

// `submit` gets the form's values, and `doubt`, which stops it the first time that it is called with a text.
// What it returns is shown as a confirmation, and what it throws as an error.
export function form(action, submit, ...fields) {
  const button = h("button", {}, action);
  const outcome = h("p", { role: "status" });
  const oninput = () => { fill(outcome); fill(button, action); doubted = null; };
  let doubted;
  const doubt = (text) => {
    if (text === doubted) return;
    doubted = text;
    throw new Doubt(text);
  };
  const onsubmit = async (event) => {
    event.preventDefault();
    if (button.ariaDisabled) return;
    button.ariaDisabled = "true";  // `disabled` would drop the focus
    fill(outcome);
    try {
      fill(outcome, await submit(new FormData(event.target), doubt)).className = "done";
    } catch (error) {
      fill(outcome, error.message).className = error instanceof Doubt ? "doubt" : "error";
      if (error instanceof Doubt) fill(button, `${action} anyway`);
    }
    button.ariaDisabled = null;
  };
  return h("form", { onsubmit, oninput, autocomplete: "off" }, h("div.fields", {}, fields), h("div.actions", {}, button, outcome));
}

// A form of stored settings. It sends only what was edited, so a stale page undoes nobody else's change.
// `save` returns what is then stored. `show` brings the fields that are not being edited up to date.
export function settingsForm(save, ...fields) {
  const property = (control) => (control.type === "checkbox" ? "checked" : "value");
  const controls = () => [...element.elements].filter((control) => control.name);
  const edited = (control) => control.name in shown && control[property(control)] !== shown[control.name];
  const shown = {};
  const show = (stored, evenIfEdited = false) => {
    for (const control of controls()) {
      const value = control.type === "checkbox" ? stored[control.name] : String(stored[control.name] ?? "");
      if (evenIfEdited || !edited(control)) {
        if (value !== control[property(control)]) fill(element.querySelector("[role=status]"));
        control[property(control)] = value;
      }
      shown[control.name] = value;
      control.disabled = !session.mayChange;
    }
  };
  const element = form("Save", async () => {
    const change = controls().filter(edited).map((control) => [control.name, control[property(control)]]);
    if (!change.length) return "Nothing has changed.";
    show(await save(Object.fromEntries(change)), true);
    return "Saved.";
  }, fields);
  element.lastChild.hidden = !session.mayChange;
  return { element, show };
}

// A button that asks first, in a dialog with a form of its own. `submit` may return what to focus next.
export function ask(label, question, submit, makeFields = () => []) {
  const onclick = () => {
    const card = opener.closest("section");
    let next;
    const asked = form(label, async (...given) => { next = await submit(...given); dialog.close(); }, makeFields());
    const cancel = h("button.quiet", { type: "button", onclick: () => dialog.close() }, "Cancel");
    cancel.autofocus = !asked.querySelector("input, select");  // so that a second Enter ends nothing
    asked.querySelector("button").after(cancel);
    const onclose = () => {
      dialog.remove();
      if (!next) return focusAgain(opener, card);
      next.focus();
      next.scrollIntoView({ block: "center" });
    };
    const dialog = h("dialog", { onclose, ariaLabel: label }, h("p", {}, question), asked);
    document.querySelector("main").append(dialog);
    dialog.showModal();
  };
  const opener = h("button.quiet", { type: "button", title: question, onclick }, label);
  return session.mayChange && opener;
}

// Shows a new secret in `place`, and returns the button that copies it.
export function reveal(place, owner, secret) {
  const text = h("code", { id: "secret" }, secret);
  const onclick = () => {
    getSelection().selectAllChildren(text);
    // Unlike navigator.clipboard, this works on plain HTTP too.
    fill(copy, document.execCommand("copy") ? "Copied" : "Selected: copy it now");
  };
  const copy = h("button", { type: "button", onclick }, "Copy");
  fill(place, h("div.secret", {}, `Copy the secret of ${owner} now. It is shown this once.`, text, copy));
  return copy;
}
