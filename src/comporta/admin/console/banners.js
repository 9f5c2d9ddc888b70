// Shows the result of a change whose form has left the page. A banner stays until the operator dismisses it.

import { fill, h, sentence } from "./elements.js";

const place = document.querySelector("#banners");

export function addBanner(content) {
  const dismiss = h("button.quiet", { type: "button", onclick: () => banner.remove() }, "Dismiss");
  const banner = h("div.banner", { role: "alert" }, content, dismiss);
  place.append(banner);
}

export const reportProblem = (text) => addBanner(h("p.error", {}, sentence(text)));

export const clearBanners = () => fill(place);
