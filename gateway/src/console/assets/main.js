// Signs in, and shows the view that the address names.

import { forgetToken, get, keepToken, session, token } from "./api.js";
import { backends } from "./backends.js";
import { call } from "./call.js";
import { calls } from "./calls.js";
import { cluster } from "./cluster.js";
import { job } from "./job.js";
import { jobs } from "./jobs.js";
import { methods } from "./methods.js";
import { overview } from "./overview.js";
import { schedule, schedules } from "./schedules.js";
import { tap } from "./tap.js";
import * as traffic from "./traffic.js";

/** Each takes a signal that aborts when it is left, and the rest of the address. */
const VIEWS = new Map([
  ["", overview],
  ["backends", backends],
  ["methods", methods],
  ["tap", tap],
  ["calls", (signal, id, index) => (id ? call(signal, id, index) : calls(signal))],
  ["jobs", (signal, id) => (id ? job(signal, id) : jobs(signal))],
  ["schedules", (signal, name) => (name ? schedule(signal, name) : schedules(signal))],
  ["cluster", cluster],
]);

const find = (selector) => document.querySelector(selector);
let [signedIn, viewing] = [null, null];

function addressParts() {
  try {
    return location.hash.split("?")[0].split("/").slice(1).map(decodeURIComponent);
  } catch {
    return [];
  }
}

function showView() {
  if (!signedIn) return;
  viewing?.abort();
  viewing = new AbortController();
  const [name = "", ...rest] = addressParts();
  find("main").replaceChildren(...(VIEWS.get(name) ?? overview)(viewing.signal, ...rest));
  for (const tab of document.querySelectorAll("nav a")) tab.ariaCurrent = tab.hash === `#/${name}` ? "page" : null;
}

function showSignIn(refusal) {
  signedIn?.abort();
  viewing?.abort();
  signedIn = null;
  forgetToken();
  find("main").replaceChildren();
  [find("#app").hidden, find("#sign-in").hidden] = [true, false];
  [find("#refusal").textContent, find("#refusal").hidden] = [refusal ?? "", !refusal];
  find("#token").focus();
}

/** A gateway with nothing but back ends may have no token, so the first try needs none. */
async function enter() {
  const failure = await get("gateway").then(() => null, (error) => error);
  if (failure?.code === 16 || signedIn) return;
  signedIn = new AbortController();
  [find("#app").hidden, find("#sign-in").hidden, find("#sign-out").hidden] = [false, true, !token()];
  traffic.follow(signedIn.signal);
  showView();
}

find("#sign-in").onsubmit = (event) => {
  event.preventDefault();
  const typed = find("#token").value.trim();
  find("#token").value = "";
  if (!/^[!-~]+$/.test(typed)) return showSignIn("A token is printable ASCII, with no spaces.");
  keepToken(typed);
  enter();
};
find("#sign-out").onclick = () => showSignIn();
session.addEventListener("refused", ({ detail }) => {
  // Several calls can be refused at once, and the first of them takes the token away.
  if (token() || find("#sign-in").hidden) showSignIn(token() && detail.message);
});
addEventListener("hashchange", showView);
enter();
