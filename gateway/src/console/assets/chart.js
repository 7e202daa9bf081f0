// A line chart of the last 15 minutes.

import { h } from "./dom.js";

const WINDOW_SECONDS = 15 * 60;
/** A readout is the latest value, if that is no older than this. */
const FRESH_SECONDS = 60;
const HEIGHT = 100;

/** The first round number that is at least `value`. */
function ceiling(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 4, 6, 8, 10].map((step) => step * unit).find((round) => round >= value * 1.05) ?? 20 * unit;
}

/** Runs of points that have a value, so that a time with none is a gap. */
function runs(points, of, top) {
  const found = [[]];
  for (const point of points) {
    const at = (age) => [Math.max(0, WINDOW_SECONDS - age).toFixed(1), (HEIGHT * (1 - of(point) / top)).toFixed(2)];
    if (of(point) == null) found.push([]);
    // A run begins at the start of its first point, or one that has a single point would not show.
    else if (!found.at(-1).length) found.at(-1).push(at(point.age + point.seconds), at(point.age));
    else found.at(-1).push(at(point.age));
  }
  return found.filter((run) => run.length);
}

/**
 * Each point covers some `seconds` that ended `age` ago. Each series has a function `of` a point, a `tone` and perhaps
 * a `label`. The scale reaches at least `least`, and at most `most`.
 */
export function chart(title, points, series, { format, least, most = Infinity }) {
  const top = Math.min(most, ceiling(Math.max(least, ...series.flatMap(({ of }) => points.map((point) => of(point) ?? 0)))));
  const grid = [0, HEIGHT / 2, HEIGHT].map((y) => h("line", { x1: 0, x2: WINDOW_SECONDS, y1: y, y2: y }));
  const paths = series.map(({ of, tone }) => {
    const found = runs(points, of, top);
    const line = found.map((run) => `M${run.join("L")}`).join("");
    const area = found.map((run) => `M${run[0][0]},${HEIGHT}L${run.join("L")}V${HEIGHT}Z`).join("");
    return [h(`path.area.${tone}`, { d: area }), h(`path.line.${tone}`, { d: line })];
  });
  const readouts = series.map(({ of, tone, label }) => {
    const value = points.filter(({ age }) => age <= FRESH_SECONDS).map(of).findLast((value) => value != null);
    const name = label && h(`span.key.${tone}`, null, label);
    return h("span.readout", null, h("strong", null, format(value)), name);
  });
  const viewBox = `0 0 ${WINDOW_SECONDS} ${HEIGHT}`;
  return h(
    "section.card.chart",
    { "aria-label": title },
    h("h2", null, title),
    h("div.readouts", null, readouts),
    h(
      "div.plot",
      null,
      h("div.scale", null, [top, top / 2, 0].map((value) => h("span", null, format(value)))),
      h("svg", { viewBox, preserveAspectRatio: "none", "aria-hidden": "true" }, grid, paths),
      h("div.times", null, h("span", null, `${WINDOW_SECONDS / 60} min ago`), h("span", null, "now")),
    ),
  );
}
