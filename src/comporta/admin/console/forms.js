// Builds fields and forms, and shows a form's errors beside the field at fault.

import { reportProblem } from "./banners.js";
import { fill, h, sentence } from "./elements.js";
import { localInputValue } from "./format.js";

// With a latest value, a browser takes only four digits for the year.
const LAST_DAY = "8999-12-31";
// A search starts once the operator has stopped typing for this long.
const TYPING_PAUSE_MS = 200;
const WHOLE_NUMBER = /^(\d+|\d{1,3}(,\d{3})+)$/;
// A browser's own words for a half-filled date do not say what is missing.
const ADVICE_BY_TYPE = {
  date: "Give a day, a month and a year of four digits, or clear all three.",
  "datetime-local": "Give both a date and a time, with a year of four digits. For never, clear every part.",
};

let formsBuilt = 0;

export const field = (label, control) => h("div.field", {}, h("label", {}, h("span", {}, label), control));

export const input = (name, properties = {}) =>
  h("input", { name, autocapitalize: "off", spellcheck: false, ...properties });

export const checkbox = (label, properties) =>
  h("label.check", {}, h("input", { type: "checkbox", ...properties }), label);

// Each option is a pair of a value and a label.
export function select(name, options, chosen) {
  const option = ([value, label]) => h("option", { value, selected: value === chosen }, label);
  return h("select", { name }, options.map(option));
}

// Returns a box that searches accounts' names. It calls `search` with its text as the operator types.
export function searchBox(value, search) {
  let typingTimer;
  function oninput() {
    clearTimeout(typingTimer);
    // The operator may have gone to another page during the pause.
    typingTimer = setTimeout(() => box.isConnected && search(box.value), TYPING_PAUSE_MS);
  }
  const label = "Search by name";
  const box = input("search", { type: "search", value, placeholder: label, ariaLabel: label, oninput });
  return box;
}

export const dayField = (label, name) => field(label, input(name, { type: "date", max: LAST_DAY }));

// Returns a field that asks when something ends. `endOf` reads its value.
export function endField(label, name, instant) {
  const control = input(name, { type: "datetime-local", max: `${LAST_DAY}T23:59` });
  control.value = localInputValue(instant);
  return field(`${label} (empty for never)`, control);
}

// Returns the time in an `endField` as ISO text, or null for never.
export function endOf(values, name) {
  if (!values.get(name)) return null;
  const end = new Date(values.get(name));
  if (end > Date.now()) return end.toISOString();
  throw fieldError(name, "That time has passed. Choose a later one, or leave it empty.");
}

// Reads a number that is written as the console writes numbers, such as 50,000. A point is refused, because
// 1.000 is one in some countries and a thousand in others.
export function wholeNumberOf(values, name) {
  const text = values.get(name).trim();
  if (!WHOLE_NUMBER.test(text)) {
    throw fieldError(name, "Write a whole number with no separators, such as 50000, or with commas: 50,000.");
  }
  const value = Number(text.replaceAll(",", ""));
  if (!Number.isSafeInteger(value)) throw fieldError(name, "That number is too large.");
  return value;
}

// Returns an error that a form shows beside its control of that name. The admin API's errors have a `field`
// too, so a control should have the name of the member that it fills.
export const fieldError = (name, message) => Object.assign(new Error(message), { field: name });

// Returns the values of a form, or throws an error for the first control that the browser finds invalid.
export function valuesOf(element) {
  const control = [...element.elements].find((each) => each.willValidate && !each.validity.valid);
  if (!control) return new FormData(element);
  const advice = control.validity.valueMissing ? "Fill this in." : ADVICE_BY_TYPE[control.type];
  throw Object.assign(new Error(advice ?? control.validationMessage), { control });
}

// A warning stops a form once. The operator may then submit the form again to go ahead.
class Warning extends Error {}

// Returns a form whose button is labelled `action`, and which calls `submit(values, warn)`.
//
// The form shows what `submit` returns as a confirmation, and what it throws as an error.
// `submit` may call `warn(text)`. That stops it, shows the text, and adds "anyway" to the button. If the
// operator then submits the form without editing it, the same warning no longer stops it.
//
// If the form has left the page by the time that it fails, a banner shows the error. That happens only if
// the form has a `dataset.change`, which says what was being changed.
export function form(action, submit, ...fields) {
  formsBuilt += 1;
  const button = h("button", { onclick: ignoreSecondClick }, action);
  const outcome = h("p", { role: "status", id: `outcome-${formsBuilt}` });
  const actions = h("div.actions", {}, button, outcome);
  let shownWarning = null;

  function warn(text) {
    if (text === shownWarning) return;
    shownWarning = text;
    throw new Warning(text);
  }

  function clearOutcome() {
    actions.append(fill(outcome));
    for (const control of element.querySelectorAll("[aria-invalid]")) {
      control.removeAttribute("aria-invalid");
      control.removeAttribute("aria-describedby");
    }
  }

  function showOutcome(text, className) {
    outcome.className = className;
    fill(outcome, text && sentence(text));
    if (text) outcome.scrollIntoView({ block: "nearest" });
  }

  function showError(error) {
    const isWarning = error instanceof Warning;
    if (!element.isConnected) {
      const consequence = isWarning ? " Nothing was changed." : "";
      const { change } = element.dataset;
      if (change) reportProblem(`${change}: ${error.message}${consequence}`);
      return;
    }
    const control = error.control ?? [...element.elements].find(({ name }) => name === error.field);
    if (control) {
      control.ariaInvalid = "true";
      control.setAttribute("aria-describedby", outcome.id);
      control.closest("label").after(outcome);
      control.focus();
    }
    if (isWarning) fill(button, `${action} anyway`);
    showOutcome(error.message, isWarning ? "doubt" : "error");
  }

  function oninput() {
    clearOutcome();
    fill(button, action);
    shownWarning = null;
  }

  async function onsubmit(event) {
    event.preventDefault();
    // The button is marked as disabled while a submission runs, so a second click does nothing.
    if (button.ariaDisabled) return;
    // The `disabled` property would take the focus away from the button.
    button.ariaDisabled = "true";
    clearOutcome();
    try {
      const confirmation = await submit(valuesOf(element), warn);
      oninput();
      showOutcome(confirmation, "done");
    } catch (error) {
      showError(error);
    }
    button.ariaDisabled = null;
  }

  // The browser's own messages vanish after a moment, so `noValidate` turns them off.
  const properties = { onsubmit, oninput, onkeydown: ignoreHeldEnter, autocomplete: "off", noValidate: true };
  const element = h("form", properties, h("div.fields", {}, fields), actions);
  return element;
}

// A warning can appear between the two halves of a double click, or while Enter is held down. Neither is an
// answer to that warning.
function ignoreSecondClick(event) {
  if (event.detail > 1) event.preventDefault();
}

function ignoreHeldEnter(event) {
  if (event.key === "Enter" && event.repeat) event.preventDefault();
}
