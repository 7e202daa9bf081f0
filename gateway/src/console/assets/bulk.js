// Retries or cancels all calls that match a filter, once their number has been shown.

import { get, post } from "./api.js";
import { openDialog } from "./dialog.js";
import { h, show } from "./dom.js";
import { callFilter } from "./filter.js";
import { count, moment, plural } from "./format.js";

const ACTIONS = {
  retry: { verb: "Retry", done: "retried", scope: "Failed calls are delivered again, oldest first. So are cancelled ones, if the filter names that state." },
  cancel: { verb: "Cancel", done: "cancelled", scope: "Calls that wait or are being delivered end. They can be retried while they are kept." },
};
const SKIPPED = {
  atMostOnce: "for at most one delivery, and may have run. Open a call to send it again.",
  inJobs: "inside jobs. Retry or cancel the job.",
  unreadable: "damaged, or no schema at hand reads the request.",
};

const noCounts = () => ({ changed: 0, atMostOnce: 0, inJobs: 0, unreadable: 0 });

/** Leaves out calls that are accepted from now on. The time is the newest call's, as the browser's clock may be off. */
async function pinned(filter, signal) {
  let page = {};
  do page = await get("calls", { page_size: 1, page_token: page.nextPageToken });
  while (!page.calls?.length && page.nextPageToken && !signal.aborted);
  const newest = page.calls?.length ? Date.parse(page.calls[0].submitTime) : 0;
  return { ...filter, until: new Date(Math.min(newest + 1, filter.until ? Date.parse(filter.until) : Infinity)).toISOString() };
}

/** Adds each page's counts to `total`, which so holds what was done even if a later page fails. */
async function eachPage(action, request, total, signal, onpage) {
  let pageToken = "";
  do {
    signal.throwIfAborted();
    const page = await post(`calls:${action}`, { ...request, pageToken });
    for (const name of Object.keys(total)) total[name] += page.counts?.[name] ?? 0;
    pageToken = page.nextPageToken;
    onpage();
  } while (pageToken);
}

function skipped(total) {
  const reasons = Object.entries(SKIPPED).filter(([name]) => total[name]);
  return reasons.map(([name, why]) => h("p", null, `${count(total[name])} more left alone: ${why}`));
}

function conditions(query) {
  const tags = [...query].map(([name, value]) => h("code", null, `${name}: ${value}`));
  return tags.length ? h("p.tags", null, tags) : h("p.problem", null, "No filter is set, so this is for every back end and method.");
}

export async function actOnAll(viewSignal, action, query, onchange) {
  const { verb, done, scope } = ACTIONS[action];
  const status = h("div.stack", { role: "status" });
  const leave = h("button", { autofocus: true, onclick: () => close() }, "Close");
  const confirm = h("button.primary", { hidden: true });
  const content = [conditions(query), h("p.hint", null, scope), status, h("div.actions", null, leave, confirm)];
  const { element, close, signal } = openDialog(viewSignal, `${verb} all that match`, content);
  const say = (text, ...more) => show(status, h("strong", null, text), more);
  const problem = (error) => h("p.problem", null, error.message);
  // Escape does what that button does, so an action that it stops still reports its count.
  element.oncancel = (event) => (event.preventDefault(), leave.click());
  const stopping = new AbortController();

  async function dryRun(filter) {
    const total = noCounts();
    say("Counting…");
    await eachPage(action, { filter, dryRun: true }, total, signal, () => say(`Counting… ${count(total.changed)}`));
    return total;
  }

  function offer(filter, total, warning) {
    const limit = total.changed > 0 && h("p.hint", null, `Calls accepted after ${moment(filter.until)} are left out.`);
    say(`${plural(total.changed, "call")} would be ${done}.`, warning, skipped(total), limit);
    [confirm.textContent, confirm.hidden] = [`${verb} ${plural(total.changed, "call")}`, !total.changed];
    confirm.onclick = () => recount(filter, total).catch((error) => show(status, problem(error)));
  }

  /** An older call can come to match while the question is open, by failing for one. */
  async function recount(filter, agreed) {
    confirm.hidden = true;
    const total = await dryRun(filter);
    if (total.changed <= agreed.changed) return act(filter, agreed);
    const warning = `More calls match than were counted, so none was ${done}. A pause keeps their number steady.`;
    offer(filter, total, h("p.problem", null, warning));
  }

  async function act(filter, agreed) {
    const total = noCounts();
    const soFar = () => `${plural(total.changed, "call")} ${done}`;
    [leave.textContent, leave.onclick] = ["Stop", () => stopping.abort(new Error("Stopped. The rest are as they were."))];
    const running = AbortSignal.any([signal, stopping.signal]);
    const onpage = () => {
      say(`${soFar()} so far…`);
      if (total.changed > agreed.changed) stopping.abort(new Error("Stopped, since more calls match than were counted."));
    };
    const error = await eachPage(action, { filter }, total, running, onpage).catch((it) => it);
    say(`${soFar()}.`, skipped(total), error && problem(error));
    [leave.textContent, leave.onclick] = ["Close", close];
    onchange();
  }

  try {
    const filter = await pinned(callFilter(query), signal);
    offer(filter, await dryRun(filter));
  } catch (error) {
    show(status, problem(error));
  }
}
