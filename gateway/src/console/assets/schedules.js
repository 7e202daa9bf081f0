// The schedules, and one schedule with its next times and last runs.

import { get, post, remove } from "./api.js";
import { openDialog } from "./dialog.js";
import { h, live } from "./dom.js";
import { commandLine, count, duration, moment, seconds, words } from "./format.js";
import { address, badge, card, code, facts, go, heading, link, note, pager, refusal, table } from "./widgets.js";

const state = ({ paused }) => badge(paused ? "paused" : "active");
const when = ({ every, cron, timeZone }) => (every ? `every ${duration(seconds(every))}` : `${cron} (${timeZone})`);

function outcome({ outcome, jobState, ticks }) {
  if (outcome === "TICK_OUTCOME_SUBMITTED") return badge(jobState);
  return badge(outcome, Number(ticks) > 1 ? `${words(outcome)} ${count(ticks)} times` : words(outcome));
}

export function schedules(signal) {
  const tokens = [];
  const columns = [
    ["Schedule", ({ name }) => link(["schedules", name], code(name))],
    ["State", state],
    ["When", (schedule) => code(when(schedule))],
    ["Next", ({ nextTimes }) => moment(nextTimes?.[0])],
    ["Last run", ({ runs }) => runs?.map(outcome)],
    ["Problem", ({ problem }) => note(problem), "rest"],
  ];
  const list = live(signal, async () => {
    const page = await get("schedules", { page_size: 50, page_token: tokens.at(-1) });
    const whenEmpty = "No schedules. Make one with: tidegate schedule set NAME JOBFILE --cron @daily";
    return [table(page.schedules, columns, whenEmpty), pager(tokens, page.nextPageToken, () => list.refresh())];
  });
  return [heading("Schedules"), h("section.card", null, list)];
}

const RUNS = [
  ["Time", ({ time }) => moment(time)],
  ["Result", outcome],
  ["Job", ({ jobId }) => jobId && link(["jobs", jobId], code(jobId.slice(0, 8)))],
  ["Detail", ({ ticks, detail }) => note(Number(ticks) ? detail : "triggered"), "rest"],
];

const TASKS = [
  ["Name", ({ name }) => name],
  ["Work", ({ call, command }) => code(call?.method ?? commandLine(command.argv ?? [])), "rest"],
];

export function schedule(signal, name) {
  const path = `schedules/${encodeURIComponent(name)}`;
  const refused = refusal();
  const act = (verb) => () => refused.unless(post(`${path}/${verb}`)).then(page.refresh);

  function askToDelete() {
    const onclick = async () => (close(), (await refused.unless(remove(path))) && go(address(["schedules"])));
    const buttons = [h("button", { onclick: () => close() }, "Close"), h("button.danger", { onclick }, "Delete schedule")];
    const text = h("p", null, "It makes no more jobs, and its history is lost. Jobs that it has made go on.");
    const { close } = openDialog(signal, `Delete ${name}?`, text, h("div.actions", null, buttons));
  }

  async function render() {
    const { schedule } = await get(path);
    const ticks = ["submitted", "skipped", "missed", "refused"].map((kind) => `${count(schedule.counts?.[kind])} ${kind}`);
    const details = facts({
      State: h("span", { role: "status" }, state(schedule)),
      When: code(when(schedule)),
      Overlap: words(schedule.overlap),
      "Catch-up": duration(seconds(schedule.catchUp)),
      Token: schedule.token,
      Ticks: ticks.join(", "),
    });
    const buttons = [
      h("button", { onclick: act("trigger") }, "Run now"),
      h("button", { onclick: act(schedule.paused ? "resume" : "pause") }, schedule.paused ? "Resume" : "Pause"),
      h("button.danger", { onclick: askToDelete }, "Delete"),
    ];
    const next = card("Next times", table(schedule.nextTimes, [["Time", moment]], "None while it is paused."));
    return [
      heading(schedule.name, buttons),
      schedule.problem ? h("p.problem", null, schedule.problem) : null,
      h("section.card", null, details),
      h("div.split", null, next, card("Last runs", table(schedule.runs, RUNS, "It has not ticked yet."))),
      card("Its job", table(schedule.job.tasks, TASKS)),
    ];
  }

  const page = live(signal, render);
  return [refused, page];
}
