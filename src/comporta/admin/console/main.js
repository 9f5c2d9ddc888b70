// Signs in, shows the page that the address names, and says how fresh it is.

import { account } from "./account.js";
import { accounts } from "./accounts.js";
import { Unauthorized, get, session } from "./api.js";
import { audit } from "./audit.js";
import { card, fill, h, note } from "./elements.js";
import { exactMoment } from "./format.js";
import { field, form, input } from "./forms.js";
import { overview } from "./overview.js";
import { refusals } from "./refusals.js";
import { tokens } from "./tokens.js";

// A page is { title, content, refresh, live }. One that is not live is refreshed only when its tab comes back.
const PAGES = new Map(Object.entries({ overview, accounts, account, refusals, audit, tokens }));
const REFRESH_AFTER = 2000;

const [main, nav, trouble, updated, bearer, signOut] =
  ["main", "nav", "#trouble", "#updated", "#bearer", "#sign-out"].map((name) => document.querySelector(name));
let visit;  // an answer for a page that was left is dropped

function signIn() {
  const submit = async (values) => {
    session.begin(values.get("token"));
    await get("me").catch((error) => { session.end(); throw error; });
    open();
  };
  const token = input("token", { type: "password", autocomplete: "current-password", required: true });
  const hint = note("Use a named admin token, or the value of COMPORTA_ADMIN_TOKEN. It is kept until this tab closes.");
  document.title = "Sign in · Comporta";
  fill(main, h("div.sign-in", {}, card("Sign in", null, hint, form("Sign in", submit, field("Admin token", token)))));
  token.focus();
}

function leave() {
  session.end();
  open();
}

function drawHeader() {
  nav.hidden = signOut.hidden = !session.token;
  nav.querySelector("[href='#tokens']").hidden = !session.mayChange;
  for (const link of nav.children) link.ariaCurrent = link.hash.startsWith(`#${visit.name}`) ? "page" : null;
  fill(bearer, session.bearer && `${session.bearer.name} (${session.bearer.role})`);
}

async function load(current) {
  session.bearer ??= await get("me");
  const page = await PAGES.get(current.name)(current.parameters);
  await page.refresh();
  if (current !== visit) return;
  current.page = page;
  drawHeader();
  document.title = `${page.title} · Comporta`;
  fill(main, page.content).focus();
  scrollTo(0, 0);
}

function report(error, { page, updatedAt }) {
  if (error instanceof Unauthorized) leave();
  else if (page) main.classList.add("stale");
  else {
    fill(updated);
    fill(main, card("This page could not be loaded", null, error.status !== 404 && note("It will appear as soon as it can be read.")));
  }
  const text = page && session.token ? `${error.message} What is shown is from ${updatedAt}.` : error.message;
  if (trouble.firstChild?.textContent === text) return;  // or it would be announced again
  fill(trouble, h("span", {}, text), session.token && h("button.quiet", { onclick: update }, "Retry"));
}

async function update() {
  const current = visit;
  if (current.busy || !session.token) return;
  clearTimeout(current.timer);
  current.busy = true;
  const error = await (current.page ? current.page.refresh() : load(current)).then(() => null, (error) => error);
  current.busy = false;
  if (current !== visit) return;
  if (error || current.page.live) current.timer = setTimeout(() => current === visit && !document.hidden && update(), REFRESH_AFTER);
  main.classList.remove("stale");
  if (error) return report(error, current);
  current.updatedAt = exactMoment(Date.now());
  fill(updated, `Updated ${current.updatedAt}`);
  fill(trouble);
}

function open() {
  if (location.hash.startsWith("#token=")) {  // the demo's link
    session.begin(location.hash.slice("#token=".length));
    history.replaceState(null, "", "#overview");
  }
  const [, asked, query] = location.hash.match(/^#?([^?]*)\??(.*)$/);
  visit = { name: PAGES.has(asked) ? asked : "overview", parameters: Object.fromEntries(new URLSearchParams(query)) };
  drawHeader();
  fill(trouble);
  fill(updated, session.token && "Loading…");
  main.classList.toggle("stale", Boolean(session.token));
  if (session.token) update();
  else signIn();
}

function comeBack() {
  if (document.hidden || !session.token) return;
  main.classList.add("stale");
  update();
}

signOut.onclick = leave;
addEventListener("hashchange", open);
document.addEventListener("visibilitychange", comeBack);
open();
