// One job: its tasks, a task's attempts, and an attempt's output.

import { get, post } from "./api.js";
import { openDialog } from "./dialog.js";
import { h, live } from "./dom.js";
import { commandLine, count, duration, elapsed, moment, result, seconds, size, textOf, words } from "./format.js";
import { progress, standing } from "./jobs.js";
import { Output } from "./output.js";
import { Steps } from "./steps.js";
import { badge, card, choice, code, facts, heading, link, note, pager, refusal, table } from "./widgets.js";

const REFRESH = 1000;
const FAILURES = ["FAILED", "TIMED_OUT", "LOST", "EXPIRED"];
const STATES = ["WAITING", "RUNNING", "SUCCEEDED", ...FAILURES, "DEPENDENCY_FAILED", "CANCELLED", "SKIPPED"];
const RETRIABLE = [...FAILURES, "CANCELLED"].map((name) => `TASK_STATE_${name}`);
const ROWS = 15;

const pick = (text, chosen, onclick) => h("button.pick", { "aria-pressed": String(chosen), onclick }, text);

/** The first task of a failed job that failed by itself, and not through another. */
async function firstFailure(path, signal) {
  if ((await get(path)).job.state !== "JOB_STATE_FAILED") return null;
  const states = FAILURES.map((name) => `TASK_STATE_${name}`);
  let page = {};
  do page = await get(`${path}/tasks`, { page_size: 1, page_token: page.nextPageToken, states });
  while (!page.tasks?.length && page.nextPageToken && !signal.aborted);
  return page.tasks?.[0];
}

export function job(signal, id) {
  const path = `jobs/${encodeURIComponent(id)}`;
  const output = new Output(signal);
  const steps = new Steps(id);
  const refused = refusal();
  const tokens = [];
  /** With no attempt chosen, the latest is shown. */
  let chosen = { index: 0, attempt: null };
  let isDurableCall = false;

  const refresh = () => [summary, graph, tasks, attempts].forEach((part) => part.refresh());
  const choose = (index, attempt) => () => {
    chosen = { index, attempt };
    refresh();
  };
  const act = (verb, query) => () => refused.unless(post(`${path}/${verb}`, undefined, query)).then(refresh);
  const askToRestart = () => {
    const confirm = h("button.danger", { onclick: () => (close(), act("retry")()) }, "Run it again");
    const text = h("p", null, "Every step runs again under a new key, and takes effect again.");
    const buttons = h("div.actions", null, h("button", { onclick: () => close() }, "Close"), confirm);
    const { close } = openDialog(signal, "Start this job anew?", text, buttons);
  };
  const openAt = (task) => {
    chosen.index = task?.index ?? 0;
    // The list's first page would not have it.
    if (chosen.index >= ROWS) state.value = task.state;
  };
  // The summary says what is wrong with a job that cannot be read.
  const opened = firstFailure(path, signal).then(openAt, () => {});

  async function showSummary() {
    const { job } = await get(path);
    isDurableCall = job.kind === "JOB_KIND_DURABLE_CALL";
    const retriable = job.endTime && job.state !== "JOB_STATE_SUCCEEDED";
    const details = facts({
      State: h("span", { role: "status" }, standing(job)),
      "Tasks ended": progress(job.counts),
      Id: code(job.jobId),
      Queue: job.queue,
      Caller: job.caller,
      Schedule: job.schedule && link(["schedules", job.schedule], job.schedule),
      Submitted: moment(job.submitTime),
      Time: elapsed(job.submitTime, job.endTime),
      "Waiting for": job.waitingReason,
      "Not run": job.afterFailure,
    });
    const cancel = h("button.danger", { disabled: Boolean(job.endTime), onclick: act("cancel") }, "Cancel");
    const retry =
      job.undoState === "UNDO_STATE_UNDONE"
        ? h("button", { onclick: askToRestart }, "Start anew")
        : h("button", { disabled: !retriable, onclick: act("retry", { no_restart: true }) }, "Retry");
    const asCall = isDurableCall && link(["calls", job.jobId], "Request and reply");
    const attention = job.attention && h("p.problem", null, `It needs attention: ${job.attention}.`);
    return [heading(job.name || "Job", asCall, retry, cancel), attention || null, h("section.card", null, details)];
  }

  async function showTasks() {
    await opened;
    const page = await get(`${path}/tasks`, { page_size: ROWS, page_token: tokens.at(-1), states: state.value });
    const columns = [
      ["Task", ({ index = 0 }) => pick(count(index), index === chosen.index, choose(index, null))],
      ["Name", (task) => code([task.name, textOf(task.input)].filter(Boolean).join(" "))],
      ["State", (task) => badge(task.state)],
      ["Result", (task) => note(task.waitingReason || result(task.attempts?.at(-1)?.outcome))],
    ];
    return [table(page.tasks, columns, "No tasks in that state."), pager(tokens, page.nextPageToken, refresh)];
  }

  async function showAttempts() {
    await opened;
    const { index, attempt } = chosen;
    const { task, spec, argv = [] } = await get(`${path}/tasks/${index}`);
    const shown = attempt ?? task.attempts?.at(-1)?.number;
    if (index === chosen.index && attempt === chosen.attempt) {
      const printing = spec.command && shown && { path: `${path}/tasks/${index}/output`, attempt: shown };
      const replied = isDurableCall && task.state === "TASK_STATE_SUCCEEDED" && { call: id };
      output.follow(printing || replied || null);
    }
    const printed = ({ stdoutBytes = 0, stderrBytes = 0 }) => size(Number(stdoutBytes) + Number(stderrBytes));
    const columns = [
      ["Attempt", ({ number }) => pick(number, number === shown, choose(index, number))],
      ["Executor", ({ executorId = "" }) => code(executorId.slice(0, 8))],
      ["Started", ({ startTime }) => moment(startTime)],
      ["Result", ({ outcome }) => (outcome ? note(result(outcome)) : badge("running"))],
      ["Output", ({ outcome }) => (outcome ? printed(outcome) : ""), "number"],
      ["Time", ({ startTime, endTime }) => elapsed(startTime, endTime), "number"],
      spec.command && ["CPU", ({ outcome }) => duration(seconds(outcome?.cpuTime)), "number"],
      spec.command && ["Memory", ({ outcome }) => (Number(outcome?.peakMemoryBytes) ? size(outcome.peakMemoryBytes) : "–"), "number"],
    ];
    const isPending = ["TASK_STATE_WAITING", "TASK_STATE_RUNNING"].includes(task.state);
    const buttons = [
      spec.call && link(["calls", id, index], "Its request and reply"),
      RETRIABLE.includes(task.state) && h("button", { onclick: act(`tasks/${index}/retry`) }, "Rerun this task"),
      isPending && h("button.danger", { onclick: act(`tasks/${index}/cancel`) }, "Stop this task"),
    ].filter(Boolean);
    return [
      h("pre.command", null, spec.call?.method ?? commandLine(argv.map(textOf))),
      table(task.attempts, columns.filter(Boolean), task.waitingReason || "It has not run."),
      !isDurableCall && buttons.length > 0 && h("div.pager.actions", null, buttons),
    ];
  }

  const options = Object.fromEntries(STATES.map((name) => [`TASK_STATE_${name}`, words(name)]));
  const state = choice("Task state", { "": "Any state", ...options }, () => {
    tokens.length = 0;
    refresh();
  });
  const [summary, tasks, attempts] = [showSummary, showTasks, showAttempts].map((part) => live(signal, part, REFRESH));
  const graph = live(signal, () => steps.render(chosen.index, (index) => choose(index, null)), REFRESH);
  graph.replaceChildren();
  const panes = h("div.split.even", null, card("Tasks", tasks, state), card("Attempts", [attempts, output.element]));
  return [summary, refused, graph, panes];
}
