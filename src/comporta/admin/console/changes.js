// Builds the forms that change something. Every one of them works in the same way:
//
// 1. As the operator types, the form asks the admin API what the change would do, and shows the answer.
// 2. On submission it asks once more. If that preview has warnings, the operator must submit again.
// 3. It sends the change with the state that the operator saw. If that state has moved, the admin API
//    refuses the change, and the form refreshes the page.

import { call, refreshAfterChange } from "./api.js";
import { fill, h, note, sentence } from "./elements.js";
import { form, valuesOf } from "./forms.js";

// A preview is asked for once the operator has stopped typing for this long.
const TYPING_PAUSE_MS = 300;
const STATUSES_OF_BAD_INPUT = [404, 409, 422];

// Returns the form as `element`, and a function `preview` that brings its preview up to date.
//
// - `title` names what is changed, for a banner that reports a failure.
// - `request(values)` returns { method, path, query, body, seen }, or null if there is nothing to change.
//   `seen` is the state that the page showed, and is added to the state that the preview showed.
// - `check(values)` may throw, to stop a submission for a reason that a preview should ignore.
// - `done(answer, values)` runs after the change and the refresh. It may return a confirmation, or throw.
// - `mainField` names the control beside which to show an error of input that names no field.
// - `onstale` is called after the page has been refreshed because its state had moved.
export function changeForm(options) {
  const { action, title, fields, request, check, refresh, done, mainField, onstale } = options;
  const panel = h("div.preview", { ariaLive: "polite" });
  // This is the preview on the screen, with the change that it is about: { about, state }.
  let shown = null;
  // Each preview and each edit starts a new turn. An answer from an earlier turn is dropped.
  let latestTurn = 0;
  let typingTimer;
  let clickEnded = Promise.resolve();

  function startTurn() {
    clearTimeout(typingTimer);
    latestTurn += 1;
    return latestTurn;
  }

  function draw(...content) {
    panel.ariaBusy = null;
    fill(panel, content);
  }

  function show(change, { effects, warnings, state }) {
    shown = { about: identityOf(change), state };
    const paragraph = (tag) => (text) => h(tag, {}, sentence(text));
    draw(effects.map(paragraph("p")), warnings.map(paragraph("p.doubt")));
  }

  async function preview() {
    const turn = startTurn();
    let showResult = draw;
    try {
      const change = request(valuesOf(element));
      const answer = change && await send(change, "preview/");
      if (answer) showResult = () => show(change, answer);
    } catch (error) {
      // The operator may still be typing, so this is only a hint. An empty field needs none.
      if (!error.control) showResult = () => draw(note(sentence(error.message)));
    }
    // Drawing moves the form's button, which would swallow a click that has begun.
    await clickEnded;
    if (turn !== latestTurn) return;
    shown = null;
    showResult();
  }

  async function submit(values, warn) {
    check?.(values);
    startTurn();
    const change = request(values);
    if (!change) return done(null, values);
    const seen = { ...(shown?.about === identityOf(change) && shown.state), ...change.seen };
    const latest = await orExplain(send(change, "preview/", seen));
    // The form itself shows the warnings, beside its button.
    show(change, { ...latest, warnings: [] });
    if (latest.warnings.length) warn(latest.warnings.join(" "));
    const answer = await orExplain(send(change, "", { ...latest.state, ...seen }));
    if (refresh) await refreshAfterChange(refresh);
    shown = null;
    draw();
    return done(answer, values);
  }

  // Returns the answer. If there is an error instead, the page is made to agree with it before it is thrown.
  async function orExplain(answer) {
    try {
      return await answer;
    } catch (error) {
      shown = null;
      draw();
      const isStale = error.code === "state_changed";
      if (!isStale && STATUSES_OF_BAD_INPUT.includes(error.status)) error.field ??= mainField;
      if (refresh && (isStale || error.status === 404)) await refreshAfterChange(refresh);
      if (isStale) {
        onstale?.();
        await preview();
      }
      throw error;
    }
  }

  const element = form(action, submit, fields);
  element.dataset.change = title;
  element.lastChild.before(panel);
  element.addEventListener("input", () => {
    startTurn();
    panel.ariaBusy = "true";
    typingTimer = setTimeout(() => element.isConnected && preview(), TYPING_PAUSE_MS);
  });
  element.lastChild.addEventListener("pointerdown", () => {
    clickEnded = new Promise((resolve) => {
      for (const type of ["click", "pointercancel", "pointerleave"]) {
        element.addEventListener(type, resolve, { once: true });
      }
    });
  });
  return { element, preview };
}

const identityOf = ({ path, query, body }) => JSON.stringify([path, query, body]);

function send({ method, path, query, body }, prefix, seen = {}) {
  return call(method, prefix + path, { ...query, if_unchanged: JSON.stringify(seen) }, body);
}
