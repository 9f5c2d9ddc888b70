// The card that lists, starts and ends blocks of IP addresses.

import { call, get, refreshAfterChange, refresher } from "./api.js";
import { card, h, redraw, table } from "./elements.js";
import { moment } from "./format.js";
import { dialogButton, field, input } from "./forms.js";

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
      async submit() {
        await call("DELETE", "blocks", { address: network });
        await refreshAfterChange(refresh);
      },
    });
    return [network, moment(ends_at), unblockButton];
  }

  const blockButton = dialogButton({
    label: "Block",
    question: "Every request from it will get 403, whatever its API key.",
    makeFields: () => [
      field("Address or network", input("address", { value: suggestAddress(), required: true })),
      field("For how long", input("duration", { value: "1h", required: true })),
    ],
    async submit(values) {
      await call("POST", "blocks", {}, Object.fromEntries(values));
      await refreshAfterChange(refresh);
    },
  });

  return { element: card("Blocks", blockButton, list), refresh };
}
