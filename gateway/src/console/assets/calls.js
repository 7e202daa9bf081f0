// The search for durable calls, with what can be done to all that it finds.

import { get } from "./api.js";
import { backlogs } from "./backlogs.js";
import { actOnAll } from "./bulk.js";
import { callLink, methodName, standing } from "./call.js";
import { failure, h, pause, show } from "./dom.js";
import { asParameters, callFilter, filterForm } from "./filter.js";
import { moment, plural } from "./format.js";
import { askToPause, pauses } from "./pauses.js";
import { addressQuery, card, code, go, heading, pager, table } from "./widgets.js";

const ROWS = 25;
const REFRESH = 2000;
/** A search may read every call that is kept, so it rests this many times as long as it took. */
const REST = 20;

const COLUMNS = [
  ["Call", callLink],
  ["Accepted", (call) => moment(call.submitTime)],
  ["Method", (call) => methodName(call.method)],
  ["State", standing],
  ["Key", (call) => code(call.idempotencyKey), "short"],
  ["Order key", (call) => code(call.orderKey), "short"],
  ["Detail", ({ detail }) => h("span.hint.line", { title: detail }, detail), "rest"],
];

/** Gives a page as it fills. The server's own pages can be short, or empty, and still not be the last. */
async function* search(filter, token) {
  const found = { calls: [], unreadable: 0, next: token };
  do {
    const page = await get("calls", { ...asParameters(filter), page_size: ROWS - found.calls.length, page_token: found.next });
    found.calls.push(...(page.calls ?? []));
    found.unreadable += page.unreadable ?? 0;
    found.next = page.nextPageToken;
    found.isWhole = !found.next || found.calls.length >= ROWS;
    yield found;
  } while (!found.isWhole);
}

function results(signal, query) {
  const [element, tokens] = [h("div.live"), []];
  let latest = 0;

  const content = ({ calls, unreadable, next, isWhole }) => [
    (isWhole || calls.length > 0) && table(calls, COLUMNS, tokens.length ? "No older call matches." : "No call matches."),
    unreadable > 0 && h("p.empty", null, `${plural(unreadable, "call")} left out, since no schema at hand reads their requests.`),
    isWhole ? pager(tokens, next, element.refresh) : h("p.empty", null, "Searching older calls…"),
  ];

  async function follow() {
    const turn = ++latest;
    const isWanted = () => turn === latest && !signal.aborted;
    for (let isFirst = true; isWanted(); isFirst = false) {
      const started = performance.now();
      try {
        for await (const found of isFirst || !document.hidden ? search(callFilter(query), tokens.at(-1)) : []) {
          if (!isWanted()) return;
          if (isFirst || found.isWhole) show(element, content(found));
        }
      } catch (error) {
        if (isWanted()) show(element, failure(error));
      }
      await pause(Math.max(REFRESH, REST * (performance.now() - started)));
    }
  }

  element.refresh = () => void follow();
  show(element, h("p.empty", null, "Searching…"));
  element.refresh();
  return element;
}

export function calls(signal) {
  const query = addressQuery();
  const [list, paused, waiting] = [results(signal, query), pauses(signal), backlogs(signal, query.get("backend"))];
  const retry = h("button", { onclick: () => actOnAll(signal, "retry", query, list.refresh) }, "Retry all that match…");
  const cancel = h("button.danger", { onclick: () => actOnAll(signal, "cancel", query, list.refresh) }, "Cancel all that match…");
  // They act on the address's filter, which a form that was edited no longer shows.
  const onedit = (differs) => {
    for (const button of [retry, cancel]) [button.disabled, button.title] = [differs, differs ? "Search first" : ""];
  };
  return [
    heading("Calls", h("button", { onclick: () => askToPause(signal, query, paused.refresh) }, "Pause…")),
    paused,
    h("section.card", null, filterForm(query, { onedit, onsearch: go })),
    card("Matching calls", list, retry, cancel),
    waiting,
  ];
}
