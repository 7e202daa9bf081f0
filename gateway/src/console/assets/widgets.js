// The parts that views share.

import { h } from "./dom.js";
import { words } from "./format.js";

const TONES = {
  good: ["ok", "succeeded", "active", "healthy", "up", "ready", "serving"],
  busy: ["running", "leader"],
  warn: ["waiting", "draining", "disconnected", "connecting", "degraded", "ejected", "learner", "paused", "unresponsive", "undoing", "missed"],
  plain: ["cancelled", "drained", "follower", "unknown", "idle", "unchecked", "skipped", "undone"],
};

export const toneOf = (state) => Object.keys(TONES).find((tone) => TONES[tone].includes(words(state))) ?? "bad";

/** A state in words, coloured by what it means. */
export const badge = (state, text = words(state)) => h(`span.badge.${toneOf(state)}`, null, text);

export const link = (parts, ...content) => h("a", { href: address(parts) }, content);

export const address = (parts) => `#/${parts.map(encodeURIComponent).join("/")}`;

/** What follows the question mark in the address, as in "#/calls?state=failed". */
export const addressQuery = () => new URLSearchParams(location.hash.replace(/^[^?]*/, ""));

/** Opens an address, afresh if it is the one that is open. */
export function go(hash) {
  const before = location.href;
  location.hash = hash;
  if (location.href === before) dispatchEvent(new HashChangeEvent("hashchange"));
}

export const heading = (title, ...beside) => h("div.heading", null, h("h1", null, title), beside);

export const card = (title, content, ...beside) =>
  h("section.card", null, h("div.heading", null, h("h2", null, title), beside), content);

export const code = (text) => h("code", { title: text }, text);

export const note = (text) => h("span.hint", null, text);

/** Shows why an action was refused. `unless(promise)` waits for one, and tells whether it was done. */
export function refusal() {
  const element = h("p.problem", { role: "alert", hidden: true });
  element.unless = async (action) => {
    element.textContent = await action.then(() => "", (error) => error.message || "It was refused.");
    element.hidden = !element.textContent;
    return element.hidden;
  };
  return element;
}

/** Each column is a title and a function of a row, and then its class, such as "number". */
export function table(rows, columns, whenEmpty) {
  if (!rows?.length) return h("p.empty", null, whenEmpty);
  const head = h("tr", null, columns.map(([title, , kind]) => h("th", { class: kind }, title)));
  const line = (row) => h("tr", null, columns.map(([, cell, kind]) => h("td", { class: kind }, cell(row))));
  return h("div.scroll", null, h("table", null, h("thead", null, head), h("tbody", null, rows.map(line))));
}

/** Named values side by side. */
export function facts(entries) {
  const known = Object.entries(entries).filter(([, value]) => value != null && value !== "");
  return h("dl.facts", null, known.map(([name, value]) => h("div", null, h("dt", null, name), h("dd", null, value))));
}

/** A bar in which each [tone, amount] takes its share of `total`. */
export function bar(parts, total, label) {
  let x = 0;
  const pieces = parts.map(([tone, amount = 0]) => {
    const width = (100 * amount) / Math.max(1, total);
    x += width;
    return h(`rect.${tone}`, { x: x - width, width, height: 1 });
  });
  const picture = h("svg", { viewBox: "0 0 100 1", preserveAspectRatio: "none", "aria-hidden": "true" }, pieces);
  return h("span.bar", null, picture, h("span", null, label));
}

/** Buttons for the page before and the page after. `tokens` holds the token of each page opened since the first. */
export function pager(tokens, next, refresh) {
  const button = (text, enabled, turn) => h("button", { disabled: !enabled, onclick: () => (turn(), refresh()) }, text);
  const previous = button("Previous", tokens.length, () => tokens.pop());
  const following = button("Next", next && next !== tokens.at(-1), () => next !== tokens.at(-1) && tokens.push(next));
  return Boolean(tokens.length || next) && h("div.pager", null, previous, following);
}

/** A list to choose from. `options` maps each value to its text. */
export function choice(label, options, onchange) {
  const items = Object.entries(options).map(([value, text]) => h("option", { value }, text));
  return h("select", { "aria-label": label, onchange }, items);
}
