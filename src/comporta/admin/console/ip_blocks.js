// The card that lists, starts and ends blocks of IP addresses.

import { get, refresher } from "./api.js";
import { dialogButton } from "./dialogs.js";
import { card, h, redraw, table } from "./elements.js";
import { moment } from "./format.js";
import { field, input } from "./forms.js";

const TITLES = ["Network", "Until", "Actions"];

// `suggestAddress` returns the address with which the Block dialog starts.
export function blocksCard(suggestAddress) {
  const list = h("div");
  const refresh = refresher(
    () => get("blocks"),
    ({ blocks }) => redraw(list, table(TITLES, blocks.map(blockRow), "No address is blocked.")),
  );

  function blockRow({ network, ends_at }) {
    const unblockButton = dialogButton({
      label: "Unblock",
      question: `End the block of ${network}?`,
      request: () => ({ method: "DELETE", path: "blocks", query: { address: network }, seen: { ends_at } }),
      refresh,
    });
    return [network, moment(ends_at), unblockButton];
  }

  const blockButton = dialogButton({
    label: "Block",
    question: "Block an address or a network.",
    makeFields: () => [
      field("Address or network", input("address", { value: suggestAddress(), required: true })),
      field("For how long", input("duration", { value: "1h", required: true })),
    ],
    request: (values) => ({ method: "POST", path: "blocks", body: Object.fromEntries(values) }),
    refresh,
  });

  return { element: card("Blocks", blockButton, list), refresh };
}
