// The list of jobs.

import { get } from "./api.js";
import { h, live } from "./dom.js";
import { count, elapsed, moment, words } from "./format.js";
import { badge, bar, choice, code, heading, link, pager, table } from "./widgets.js";

const STATES = ["WAITING", "RUNNING", "SUCCEEDED", "FAILED", "CANCELLED"].map((state) => `JOB_STATE_${state}`);

export function progress({ total = 0, waiting = 0, running = 0, succeeded = 0, cancelled = 0, skipped = 0 } = {}) {
  const [needed, ended] = [total - skipped, total - skipped - waiting - running];
  const parts = [["good", succeeded], ["bad", ended - succeeded - cancelled], ["plain", cancelled], ["busy", running]];
  return bar(parts, needed, `${count(ended)} of ${count(needed)}`);
}

/** Its state, and how far its undoing is. */
export function standing({ state, undoState = "UNDO_STATE_UNSPECIFIED" }) {
  return [badge(state), undoState !== "UNDO_STATE_UNSPECIFIED" && badge(undoState)];
}

export function jobTable(jobs, { brief } = {}) {
  const details = [
    ["Id", (job) => code(job.jobId.slice(0, 8))],
    ["Queue", (job) => (job.kind === "JOB_KIND_DURABLE_CALL" ? "durable call" : job.queue)],
    ["Submitted", (job) => moment(job.submitTime)],
  ];
  const columns = [
    ["Job", (job) => link(["jobs", job.jobId], code(job.name || job.jobId)), "rest"],
    ["State", standing],
    ["Tasks ended", (job) => progress(job.counts)],
    ...(brief ? [] : details),
    ["Time", (job) => elapsed(job.submitTime, job.endTime), "number"],
  ];
  return table(jobs, columns, "No jobs. Start one with: tidegate run -- echo hello");
}

export function jobs(signal) {
  const tokens = [];
  const restart = () => {
    tokens.length = 0;
    list.refresh();
  };
  const states = Object.fromEntries(STATES.map((state) => [state, words(state)]));
  const state = choice("State", { "": "Any state", ...states, attention: "needs attention" }, restart);
  const kinds = { "": "Any kind", JOB_KIND_SUBMITTED: "submitted", JOB_KIND_DURABLE_CALL: "durable calls" };
  const kind = choice("Kind", kinds, restart);
  const list = live(signal, async () => {
    const wanted = state.value === "attention" ? { needs_attention: true } : { states: state.value };
    const page = await get("jobs", { page_size: 50, page_token: tokens.at(-1), kind: kind.value, ...wanted });
    return [jobTable(page.jobs), pager(tokens, page.nextPageToken, () => list.refresh())];
  });
  return [heading("Jobs", state, kind), h("section.card", null, list)];
}
