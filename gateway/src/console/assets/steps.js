// A job's steps as a graph, and each one's request, reply and undo.

import { get } from "./api.js";
import { h } from "./dom.js";
import { commandLine, result, textOf, words } from "./format.js";
import { badge, card, link, note, table, toneOf } from "./widgets.js";

/** A larger job has only the list of its tasks. */
const MAX_TASKS = 100;
const BOX = { width: 176, height: 52, across: 228, down: 68, characters: 21 };
const VALUE_CHARACTERS = 600;
const CONDITIONS = { WHEN_FAILURE: "on failure", WHEN_ALWAYS: "always" };

const cut = (text, most) => ([...text].length > most ? `${[...text].slice(0, most - 1).join("")}…` : text);
const title = ({ index, task }) => [task.name || `task ${index}`, textOf(task.input)].filter(Boolean).join(" ");
const value = (text) => text && h("pre.value", null, cut(text, VALUE_CHARACTERS));

function stateOf({ task, undo }) {
  if (undo?.task.state === "TASK_STATE_SUCCEEDED") return "undone";
  if (/FAILED$|TIMED_OUT|LOST|EXPIRED/.test(undo?.task.state)) return "not undone";
  return task.outcomeUnknown ? "outcome unknown" : words(task.state);
}

/** Gives each step a column to the right of all that it waits for, and the first free row of it. */
function arrange(steps) {
  const heights = [];
  const place = (step) => {
    if (step.needs) return step;
    step.needs = steps.filter(({ task }) => step.spec.dependsOn?.includes(task.name)).map(place);
    const column = Math.max(-1, ...step.needs.map((needed) => needed.column)) + 1;
    heights[column] = (heights[column] ?? 0) + 1;
    return Object.assign(step, { column, x: column * BOX.across + 2, y: (heights[column] - 1) * BOX.down + 18 });
  };
  steps.forEach(place);
  return { width: (heights.length - 1) * BOX.across + BOX.width + 4, height: Math.max(...heights) * BOX.down + 4 };
}

function edge(from, to) {
  const [x, y, endY] = [from.x + BOX.width, from.y + BOX.height / 2, to.y + BOX.height / 2];
  const bend = (BOX.across - BOX.width) / 2;
  // One that passes a column runs in the gap above its boxes.
  const [left, right, gap] = [x + 2 * bend, to.x - 2 * bend, from.y - 9];
  const detour = to.column > from.column + 1 ? `C${x + bend},${y} ${x + bend},${gap} ${left},${gap} H${right} C${to.x - bend},${gap}` : `C${x + bend},${y}`;
  const d = `M${x},${y} ${detour} ${to.x - bend},${endY} ${to.x},${endY} m-6,-4 l6,4 l-6,4`;
  return h(CONDITIONS[to.spec.when] ? "path.edge.conditional" : "path.edge", { d });
}

function box(step, isChosen, onclick) {
  const { x, y } = step;
  const onkeydown = ({ key }) => void (key === "Enter" && onclick());
  const state = [stateOf(step), CONDITIONS[step.spec.when]].filter(Boolean).join(" · ");
  return h(
    `g.step.${toneOf(stateOf(step))}`,
    { role: "button", tabindex: 0, "aria-label": `${title(step)}: ${state}`, "aria-pressed": String(isChosen), onclick, onkeydown },
    h("rect", { x, y, width: BOX.width, height: BOX.height, rx: 9 }),
    h("text.name", { x: x + 12, y: y + 22 }, cut(title(step), BOX.characters)),
    h("text.state", { x: x + 12, y: y + 40 }, state),
  );
}

/** What was sent or run. */
function request({ spec, argv, details }) {
  if (!spec.call) return value(commandLine(argv.map(textOf)));
  return [note(spec.call.method), value(details?.request === undefined ? spec.call.jsonBody : JSON.stringify(details.request))];
}

function reply({ task, details }) {
  if (task.state === "TASK_STATE_SUCCEEDED" && details?.response !== undefined) return value(JSON.stringify(details.response));
  return note(result(task.attempts?.at(-1)?.outcome));
}

export class Steps {
  /** By index, each task as it was last looked up. */
  #known = new Map();

  constructor(id) {
    [this.id, this.path] = [id, `jobs/${encodeURIComponent(id)}`];
  }

  /** Nothing for a job that is too large, or is only commands that wait for nothing. */
  async render(chosen, choose) {
    // The job's summary says what is wrong with one that cannot be read.
    const { job } = await get(this.path).catch(() => ({}));
    if (job?.kind !== "JOB_KIND_SUBMITTED" || job.counts.total > MAX_TASKS) return null;
    const { tasks } = await get(`${this.path}/tasks`, { page_size: MAX_TASKS });
    if (tasks.every((task) => !task.method && !task.name)) return null;
    const all = await Promise.all(tasks.map((task) => this.#lookUp(task)));
    const steps = all.filter(({ task }) => task.undoesIndex == null).map((step) => ({ ...step, undo: all[step.task.undoIndex] }));
    if (steps.every(({ spec, undo }) => !spec.call && !spec.dependsOn?.length && !undo)) return null;

    const size = arrange(steps);
    const edges = steps.map((step) => step.needs.map((needed) => edge(needed, step)));
    const boxes = steps.map((step) => box(step, step.index === chosen, choose(step.index)));
    const name = (step) => (step.spec.call ? link(["calls", this.id, step.index], title(step)) : title(step));
    const columns = [
      ["Step", (step) => h("div", null, name(step))],
      ["Request", request],
      ["Reply", reply],
      ["Undo", ({ undo }) => undo && [h("div", null, badge(undo.task.state)), request(undo), reply(undo)]],
    ];
    return card("Steps", [h("div.graph.scroll", null, h("svg", size, edges, boxes)), h("div.steps", null, table(steps, columns))]);
  }

  async #lookUp(task) {
    const { index = 0 } = task;
    const version = JSON.stringify([task.state, task.attempts?.at(-1)]);
    if (this.#known.get(index)?.version !== version) {
      const details = task.method ? await get(`calls/${encodeURIComponent(this.id)}/details`, { index }).catch(() => null) : null;
      const { spec, argv = [] } = await get(`${this.path}/tasks/${index}`);
      this.#known.set(index, { version, spec, argv, details });
    }
    return { ...this.#known.get(index), index, task };
  }
}
