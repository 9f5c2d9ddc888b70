// Reads what takes many calls of the admin API, such as a statement of 100,000 accounts.

import { get } from "./api.js";
import { fill, h } from "./elements.js";

// Returns a function `start(work)`, which stops any earlier work and calls `work(read)`.
//
// `read` is like `get`. It throws once later work has started or the signal `leaving` has fired, so a loop of
// calls ends by itself. Any other error is shown in the element `place`, with a button that starts again.
export function longReader(place, leaving) {
  let current = new AbortController();

  async function start(work) {
    current.abort();
    current = new AbortController();
    const { signal } = current;
    const isStopped = () => signal.aborted || leaving.aborted;

    async function read(path, query) {
      const answer = await get(path, query);
      if (isStopped()) throw new Error("The read was stopped.");
      return answer;
    }

    try {
      await work(read);
    } catch (error) {
      if (isStopped()) return;
      const retry = h("button.quiet", { type: "button", onclick: () => start(work) }, "Retry");
      fill(place, h("div.actions", {}, h("p.error", {}, error.message), error.status !== 422 && retry));
    }
  }

  return start;
}
