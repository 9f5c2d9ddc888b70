// Signs in, shows the page that the address names, and keeps it fresh.

import { account } from "./account.js";
import { accounts } from "./accounts.js";
import { Unauthorized, get, session } from "./api.js";
import { audit } from "./audit.js";
import { card, field, fill, form, h, note } from "./elements.js";
import { overview } from "./overview.js";

const PAGES = new Map(Object.entries({ overview, accounts, account, audit }));
const REFRESH_AFTER = 2000;

const [main, nav, trouble, signOut] = ["main", "nav", "#trouble", "#sign-out"].map((name) => document.querySelector(name));
let visits = 0;  // an answer for a page that was left is dropped

function signIn() {
  const submit = async (values) => {
    session.begin(values.get("token"));
    await get("plans").catch((error) => { session.end(); throw error; });
    show();
  };
  const token = h("input", { type: "password", name: "token", autocomplete: "current-password", required: true, autofocus: true });
  const hint = note("The token is the value of COMPORTA_ADMIN_TOKEN. It is kept until this tab closes.");
  return { title: "Sign in", content: h("div.sign-in", {}, card("Sign in", null, hint, form("Sign in", submit, field("Admin token", token)))) };
}

function leave() {
  session.end();
  show();
}

function report(error) {
  if (error instanceof Unauthorized) leave();
  fill(trouble, error.message);
}

async function keepFresh(refresh, visit) {
  while (true) {
    await new Promise((resolve) => setTimeout(resolve, REFRESH_AFTER));
    if (visit !== visits) return;
    // Redrawing would take the focus from a link that the keyboard has reached.
    if (document.hidden || main.querySelector("table a:focus-visible")) continue;
    await refresh().then(() => fill(trouble), (error) => visit === visits && report(error));
  }
}

async function show() {
  const visit = ++visits;
  if (location.hash.startsWith("#token=")) {  // the demo's link
    session.begin(location.hash.slice("#token=".length));
    history.replaceState(null, "", "#overview");
  }
  const [, asked, query] = location.hash.match(/^#?([^?]*)\??(.*)$/);
  const name = PAGES.has(asked) ? asked : "overview";
  nav.hidden = signOut.hidden = !session.token;
  for (const link of nav.children) link.ariaCurrent = link.hash.startsWith(`#${name}`) ? "page" : null;
  fill(trouble);
  try {
    const page = session.token ? await PAGES.get(name)(Object.fromEntries(new URLSearchParams(query))) : signIn();
    if (visit !== visits) return;
    document.title = `${page.title} · Comporta`;
    fill(main, page.content);
    scrollTo(0, 0);
    if (page.refresh) keepFresh(page.refresh, visit);
  } catch (error) {
    if (visit !== visits) return;
    fill(main);
    report(error);
  }
}

signOut.onclick = leave;
addEventListener("hashchange", show);
show();
