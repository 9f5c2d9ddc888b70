// Every change to an account or an API key, however it was made.

import { get } from "./api.js";
import { accountLink, card, h, pager, table } from "./elements.js";
import { moment } from "./format.js";

const detail = ([name, value]) => `${name}: ${typeof value === "string" ? value : JSON.stringify(value)}`;

const row = ({ at, actor, action, account, details }) =>
  [moment(at), accountLink(account), action, h("span.note", {}, Object.entries(details).map(detail).join(", ")), actor];

export async function audit({ after = "" }) {
  const { entries, next } = await get("audit", { after });
  const list = table(["When", "Account", "Change", "Details", "Through"], entries.map(row), "Nothing has changed yet.");
  return { title: "Audit log", content: card("Audit log", null, list, pager("audit", { after }, next)) };
}
