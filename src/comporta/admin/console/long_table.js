// A table that stays short and quick however many rows it has, as with a policy of hundreds of cases.

import { h } from "./elements.js";
import { field, input } from "./forms.js";
import { pagedTable } from "./paged_table.js";

export const PAGE_SIZE = 10;
// These are accents and invisible characters.
const UNSEEN = /[\p{Mn}\p{Cf}]/gu;
// Unicode does not split these letters into a plain letter and an accent.
const PLAIN_LETTERS = { ø: "o", ł: "l", đ: "d", ı: "i", ħ: "h", ß: "ss", ς: "σ" };

// Returns an `element`, and a function `show` that takes the table's items. Each item is
// { words, rank, cells }. The filter searches `words`, and the function `cells` builds the item's row.
//
// If the items do not all fit on a page, a filter appears, and those with the highest rank come first.
export function longTable(titles, filterLabel, emptyText = "") {
  let items = [];
  const pages = pagedTable(titles, PAGE_SIZE, draw);
  const filter = input("filter", { type: "search", autocomplete: "off", oninput: applyFilter });
  const filterField = field(filterLabel, filter);

  function applyFilter() {
    pages.toFirstPage();
    draw();
  }

  function draw() {
    const isLong = items.length > PAGE_SIZE;
    filterField.hidden = !isLong;
    const found = isLong ? matching(items, filter.value).sort((a, b) => b.rank - a.rank) : items;
    const onPage = found.slice(pages.offset(), pages.offset() + PAGE_SIZE);
    const rows = onPage.map((item) => ({ id: JSON.stringify(item.words), cells: item.cells() }));
    pages.show(rows, found.length, isLong ? "Nothing matches the filter." : emptyText);
  }

  function show(newItems) {
    items = newItems;
    draw();
  }

  return { element: h("div.long-table", {}, filterField, pages.element), show };
}

function matching(items, typed) {
  const wanted = folded(typed).split(/\s+/);
  return items.filter(({ words }) => {
    const text = folded(words.join(" "));
    return wanted.every((word) => text.includes(word));
  });
}

// Drops letter case and accents, as `folded` in accounts/spellings.py does for the searches of the admin API.
function folded(text) {
  const letters = [...text.normalize("NFKD").toLowerCase().replace(UNSEEN, "")];
  return letters.map((letter) => PLAIN_LETTERS[letter] ?? letter).join("");
}
