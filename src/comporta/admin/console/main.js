// Signs the operator in, shows the page that the address names, and keeps that page fresh.

import { accountPage } from "./account.js";
import { accountsPage } from "./accounts.js";
import { Unauthorized, get, session } from "./api.js";
import { auditPage } from "./audit.js";
import { clearBanners } from "./banners.js";
import { billingPage } from "./billing.js";
import { card, fill, h, note } from "./elements.js";
import { exactMoment } from "./format.js";
import { field, fieldError, form, input } from "./forms.js";
import { overviewPage } from "./overview.js";
import { refusalsPage } from "./refusals.js";
import { tokensPage } from "./tokens.js";

// Each function takes the parameters in the address, and an AbortSignal that fires when the operator leaves.
// It returns a page: { title, content, refresh, live }.
// A live page is refreshed on a timer. Any other page is refreshed only when its browser tab is shown again.
const PAGES = new Map([
  ["overview", overviewPage],
  ["accounts", accountsPage],
  ["account", accountPage],
  ["billing", billingPage],
  ["refusals", refusalsPage],
  ["audit", auditPage],
  ["tokens", tokensPage],
]);
const REFRESH_AFTER_MS = 2000;

const main = document.querySelector("main");
const nav = document.querySelector("nav");
const shadowBanner = document.querySelector("#shadow");
const troubleBanner = document.querySelector("#trouble");
const updatedLabel = document.querySelector("#updated");
const bearerLabel = document.querySelector("#bearer");
const signOutButton = document.querySelector("#sign-out");

// A visit is one stay on one page:
// { name, parameters, focusedAtStart, leaving, page, busy, timer, updatedAt }.
// Each change of the address starts a new visit. An answer that arrives for an earlier visit is dropped.
let currentVisit;

function showSignIn() {
  async function submit(values) {
    session.begin(values.get("token"));
    try {
      // This call only tests the token. If it fails, the token is not kept.
      await get("me");
    } catch (error) {
      session.end();
      throw error instanceof Unauthorized ? fieldError("token", error.message) : error;
    }
    openAddress();
  }
  const token = input("token", { type: "password", autocomplete: "current-password", required: true });
  const hint = note(
    "Use a named admin token, or the value of COMPORTA_ADMIN_TOKEN. It is kept until this tab closes.",
  );
  const signInForm = form("Sign in", submit, field("Admin token", token));
  document.title = "Sign in · Comporta";
  fill(main, h("div.sign-in", {}, card("Sign in", null, hint, signInForm)));
  token.focus();
}

function signOut() {
  session.end();
  clearBanners();
  openAddress();
}

function signOutAndSayWhy({ detail: error }) {
  // The form for signing in shows its own errors.
  if (main.querySelector(".sign-in") && nav.hidden) return;
  signOut();
  fill(troubleBanner, h("span", {}, `You have been signed out. ${error.message}`));
}

function drawHeader() {
  nav.hidden = !session.token;
  signOutButton.hidden = !session.token;
  if (!session.token) shadowBanner.hidden = true;
  nav.querySelector("[href='#tokens']").hidden = !session.mayChange;
  for (const link of nav.children) {
    // Matching only the start also marks "#accounts" while the page "account" is open.
    link.ariaCurrent = link.hash.startsWith(`#${currentVisit.name}`) ? "page" : null;
  }
  fill(bearerLabel, session.bearer && `${session.bearer.name} (${session.bearer.role})`);
}

// Builds the visit's page and reads its data. The page appears only once it is complete.
async function loadPage(visit) {
  session.bearer ??= await get("me");
  const buildPage = PAGES.get(visit.name);
  const page = await buildPage(visit.parameters, visit.leaving.signal);
  await page.refresh();
  if (visit !== currentVisit) return;
  visit.page = page;
  drawHeader();
  document.title = `${page.title} · Comporta`;
  fill(main, page.content);
  // An operator who has moved to a link in the header during the load may be about to press Enter there.
  const hasMovedOn = ![visit.focusedAtStart, document.body].includes(document.activeElement);
  if (!hasMovedOn) main.focus();
  scrollTo(0, 0);
}

// With a page on the screen, its data is marked as stale. With none, a card says that loading failed.
// Either way, the banner shows the message.
function showError(error, { page, updatedAt }) {
  if (page) {
    main.classList.add("stale");
  } else {
    const reassurance = error.status !== 404 && note("It will appear as soon as it can be read.");
    fill(updatedLabel);
    fill(main, card("This page could not be loaded", null, reassurance));
  }
  const text = page ? `${error.message} What is shown is from ${updatedAt}.` : error.message;
  // Drawing the same text again would make a screen reader announce it again.
  if (troubleBanner.firstChild?.textContent === text) return;
  const retry = h("button.quiet", { onclick: update }, "Retry");
  fill(troubleBanner, h("span", {}, text), retry);
}

// A reload of the policy may begin or end its shadow, so every update asks again.
async function refreshShadowBanner() {
  const { shadow } = await get("plans");
  shadowBanner.hidden = !(shadow && session.token);
}

// Loads the current page, or refreshes it if it is already loaded.
async function update() {
  const visit = currentVisit;
  if (visit.busy || !session.token) return;
  clearTimeout(visit.timer);
  visit.busy = true;
  let failure = null;
  try {
    await refreshShadowBanner();
    await (visit.page ? visit.page.refresh() : loadPage(visit));
  } catch (error) {
    failure = error;
  }
  visit.busy = false;
  if (visit !== currentVisit) return;

  // A failure is retried on the timer, even on a page that is not live.
  schedule(visit, failure || visit.page.live ? update : checkToken);
  main.classList.remove("stale");
  if (failure) {
    showError(failure, visit);
    return;
  }
  visit.updatedAt = exactMoment(Date.now());
  fill(updatedLabel, `Updated ${visit.updatedAt}`);
  fill(troubleBanner);
}

// A page that is not live still makes a small call on the timer, to learn if its admin token is revoked.
async function checkToken() {
  const visit = currentVisit;
  const { timer } = visit;
  await get("me").catch(() => {});
  // An update that began meanwhile has its own timer.
  if (visit.timer === timer) schedule(visit, checkToken);
}

// A hidden tab stops updating. `resumeIfVisible` starts it again.
function schedule(visit, work) {
  clearTimeout(visit.timer);
  visit.timer = setTimeout(() => {
    if (visit === currentVisit && !document.hidden) work();
  }, REFRESH_AFTER_MS);
}

function resumeIfVisible() {
  if (document.hidden || !session.token) return;
  main.classList.add("stale");
  update();
}

// Starts a visit to the page that the address names, such as "#account?name=acme".
function openAddress() {
  // `comporta demo` prints a link that holds the admin token. The token is taken out of the address.
  if (location.hash.startsWith("#token=")) {
    session.begin(location.hash.slice("#token=".length));
    history.replaceState(null, "", "#overview");
  }
  const { name, query } = location.hash.match(/^#?(?<name>[^?]*)\??(?<query>.*)$/).groups;
  currentVisit?.leaving.abort();
  currentVisit = {
    name: PAGES.has(name) ? name : "overview",
    parameters: Object.fromEntries(new URLSearchParams(query)),
    focusedAtStart: document.activeElement,
    leaving: new AbortController(),
  };
  drawHeader();
  fill(troubleBanner);
  fill(updatedLabel, session.token && "Loading…");
  main.classList.toggle("stale", Boolean(session.token));
  if (session.token) update();
  else showSignIn();
}

signOutButton.onclick = signOut;
addEventListener("unauthorized", signOutAndSayWhy);
addEventListener("hashchange", openAddress);
document.addEventListener("visibilitychange", resumeIfVisible);
openAddress();
