// Builds the dialogs in which an operator makes a change, and shows the secrets that some changes return.

import { session } from "./api.js";
import { addBanner } from "./banners.js";
import { changeForm } from "./changes.js";
import { fill, focusReplacement, h, sentence } from "./elements.js";

// Returns a button that opens a dialog with a question and a form. For an admin token that may change
// nothing, it returns false, so that no button is drawn.
//
// `question` names what the dialog acts on. `makeFields` is called each time that the dialog opens.
// `done` may return an element, which then gets the focus when the dialog closes. The other options are
// those of `changeForm`.
export function dialogButton({ label, question, makeFields = () => [], request, done, ...options }) {
  function openDialog() {
    const enclosingCard = opener.closest("section");
    let nextFocus;
    let isOpenerStale = false;

    // Once the state has moved, the row that opened the dialog is out of date. The operator then goes by the
    // dialog's preview alone.
    function currentRequest(values) {
      const change = request(values);
      return change && isOpenerStale ? { ...change, seen: {} } : change;
    }

    function finish(answer, values) {
      nextFocus = answer && done?.(answer, values);
      if (dialog.open) dialog.close();
      else focusNext();
    }

    function focusNext() {
      nextFocus?.focus();
      nextFocus?.scrollIntoView({ block: "center" });
    }

    function onclose() {
      dialog.remove();
      if (nextFocus) focusNext();
      else focusReplacement(opener, enclosingCard);
    }

    const { element, preview } = changeForm({
      ...options,
      action: label,
      title: question.replace(/[.?]$/, ""),
      fields: makeFields(),
      request: currentRequest,
      done: finish,
      onstale() {
        isOpenerStale = true;
      },
    });
    const cancel = h("button.quiet", { type: "button", onclick: () => dialog.close() }, "Cancel");
    // If there are no fields, Cancel gets the focus. Pressing Enter twice then cannot revoke anything.
    cancel.autofocus = !element.querySelector("input, select");
    element.querySelector("button").after(cancel);
    const heading = h("h2", {}, sentence(question), " ");
    const dialog = h("dialog", { onclose, ariaLabel: label }, heading, element);
    document.querySelector("main").append(dialog);
    dialog.showModal();
    preview();
  }

  const opener = h("button.quiet", { type: "button", title: question, onclick: openDialog }, label);
  return session.mayChange && opener;
}

// Shows a new secret inside the element `place`, and returns the button that copies it.
export function revealSecret(place, owner, secret) {
  const secretText = h("code", { id: "secret" }, secret);
  function copy() {
    getSelection().selectAllChildren(secretText);
    // Unlike navigator.clipboard, execCommand also works when the console is served over plain HTTP.
    fill(copyButton, document.execCommand("copy") ? "Copied" : "Selected: copy it now");
  }
  const copyButton = h("button", { type: "button", onclick: copy }, "Copy");
  const advice = `Copy the secret of ${owner} now. It is shown this once.`;
  const box = h("div.secret", {}, advice, secretText, copyButton);
  // The operator may have gone to another page while the secret was being made.
  if (place.isConnected) fill(place, box);
  else addBanner(box);
  return copyButton;
}
