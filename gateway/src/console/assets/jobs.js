// The list of jobs.

import { get } from "./api.js";
import { h, live } from "./dom.js";
import { count, elapsed, moment, words } from "./format.js";
import { badge, bar, choice, code, heading, link, pager, table } from "./widgets.js";

const STATES = ["WAITING", "RUNNING", "SUCCEEDED", "FAILED", "CANCELLED"].map((state) => `JOB_STATE_${state}`);

export function progress({ total = 0, waiting = 0, running = 0, succeeded = 0, cancelled = 0 } = {}) {
  const ended = total - waiting - running;
  const parts = [["good", succeeded], ["bad", ended - succeeded - cancelled], ["plain", cancelled], ["busy", running]];
  return bar(parts, total, `${count(ended)} of ${count(total)}`);
}

export function jobTable(jobs, { brief } = {}) {
  const details = [
    ["Id", (job) => code(job.jobId.slice(0, 8))],
    ["Queue", (job) => (job.kind === "JOB_KIND_DURABLE_CALL" ? "durable call" : job.queue)],
    ["Submitted", (job) => moment(job.submitTime)],
  ];
  const columns = [
    ["Job", (job) => link(["jobs", job.jobId], code(job.name || job.jobId)), "rest"],
    ["State", (job) => badge(job.state)],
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
  const state = choice("State", { "": "Any state", ...Object.fromEntries(STATES.map((s) => [s, words(s)])) }, restart);
  const kinds = { "": "Any kind", JOB_KIND_SUBMITTED: "submitted", JOB_KIND_DURABLE_CALL: "durable calls" };
  const kind = choice("Kind", kinds, restart);
  const list = live(signal, async () => {
    const page = await get("jobs", { page_size: 50, page_token: tokens.at(-1), states: state.value, kind: kind.value });
    return [jobTable(page.jobs), pager(tokens, page.nextPageToken, () => list.refresh())];
  });
  return [heading("Jobs", state, kind), h("section.card", null, list)];
}
