// A table that shows one page of its rows at a time, and keeps the keyboard's place when it is drawn again.

import { h, redraw, table } from "./elements.js";
import { number } from "./format.js";

const FOCUSABLE = "a, button";

// Returns the buttons Previous and Next as `element`, and a function `show` that says where the operator is.
// The buttons call `turnBy` with -1 and 1. They are never replaced, so one that has the focus keeps it.
export function pageButtons(turnBy) {
  const previous = h("button.quiet", { type: "button", onclick: () => turnBy(-1) }, "Previous");
  const next = h("button.quiet", { type: "button", onclick: () => turnBy(1) }, "Next");
  const position = h("p.note", { role: "status" });
  const element = h("div.heading", { hidden: true }, position, h("div.actions", {}, previous, next));

  function show(text, { isFirst, isLast }) {
    element.hidden = isFirst && isLast;
    // The `disabled` property would take the focus away from a button.
    previous.ariaDisabled = isFirst ? "true" : null;
    next.ariaDisabled = isLast ? "true" : null;
    redraw(position, new Text(text));
  }

  return { element, show };
}

// Returns an `element`, and a function `show` that draws a page. `onTurn` is called when the operator turns
// the page. It must get the `pageSize` rows that start at `offset()`, and pass them to `show`.
export function pagedTable(titles, pageSize, onTurn) {
  let pageIndex = 0;
  let lastPageIndex = 0;
  let shownIds = [];

  const buttons = pageButtons((step) => turnTo(pageIndex + step));
  const list = h("div");

  function turnTo(wanted) {
    if (wanted < 0 || wanted > lastPageIndex) return;
    pageIndex = wanted;
    onTurn();
  }

  // Each row is { id, cells }. Its `id` is any text that stays the same from one refresh to the next.
  // `total` is the number of rows on all pages together.
  function show(rows, total, emptyText) {
    lastPageIndex = Math.max(Math.ceil(total / pageSize) - 1, 0);
    // The list has shrunk, and no longer has the page that the operator was on.
    if (pageIndex > lastPageIndex) {
      turnTo(lastPageIndex);
      return;
    }
    const pages = `page ${number(pageIndex + 1)} of ${number(lastPageIndex + 1)}`;
    const ends = { isFirst: pageIndex === 0, isLast: pageIndex === lastPageIndex };
    buttons.show(`Showing ${rows.length} of ${number(total)}, ${pages}`, ends);

    const place = placeOfFocus();
    redraw(list, table(titles, rows.map((row) => row.cells), emptyText));
    shownIds = rows.map((row) => row.id);
    if (place) focusOn(place);
  }

  const rowElements = () => [...list.querySelectorAll("tbody tr")];

  // Many rows may hold the same link, so only the row can tell which of them had the focus.
  function placeOfFocus() {
    const focused = document.activeElement;
    const rowIndex = rowElements().findIndex((row) => row.contains(focused));
    if (rowIndex < 0) return null;
    const controls = [...rowElements()[rowIndex].querySelectorAll(FOCUSABLE)];
    return { id: shownIds[rowIndex], rowIndex, controlIndex: controls.indexOf(focused) };
  }

  // The focus follows a row that has moved. If the row has left the page, the focus stays at its position.
  function focusOn({ id, rowIndex, controlIndex }) {
    const newIndex = shownIds.includes(id) ? shownIds.indexOf(id) : Math.min(rowIndex, shownIds.length - 1);
    const control = rowElements()[newIndex]?.querySelectorAll(FOCUSABLE)[controlIndex];
    // A button that took another row's place may do something else, so it must not get the operator's Enter.
    if (shownIds.includes(id) || control?.matches("a")) control?.focus({ preventScroll: true });
  }

  return {
    element: h("div.long-table", {}, buttons.element, list),
    show,
    offset: () => pageIndex * pageSize,
    toFirstPage() {
      pageIndex = 0;
    },
  };
}
