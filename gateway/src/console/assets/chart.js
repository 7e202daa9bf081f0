// A line chart of recent traffic.

import { h } from "./dom.js";
import { WINDOW_SECONDS, history } from "./traffic.js";

const HEIGHT = 100;

/** The first round number that is at least `value`. */
function ceiling(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 4, 6, 8, 10].map((step) => step * unit).find((round) => round >= value * 1.05) ?? 20 * unit;
}

/** Runs of points that have a value, so that a time with none is a gap. */
function runs(field, top) {
  const now = performance.now() / 1000;
  const found = [[]];
  for (const point of history) {
    const x = Math.min(WINDOW_SECONDS, WINDOW_SECONDS + 1 - (now - point.time));
    if (point[field] == null) found.push([]);
    else found.at(-1).push([x.toFixed(2), (HEIGHT * (1 - point[field] / top)).toFixed(2)]);
  }
  return found.filter((run) => run.length);
}

/** Each series names a `field` of the history, a `tone` and perhaps a `label`. The scale reaches at least `least`. */
export function chart(title, series, format, least) {
  const top = ceiling(Math.max(least, ...series.flatMap(({ field }) => history.map((point) => point[field] ?? 0))));
  const grid = [0, HEIGHT / 2, HEIGHT].map((y) => h("line", { x1: 0, x2: WINDOW_SECONDS, y1: y, y2: y }));
  const paths = series.map(({ field, tone }) => {
    const found = runs(field, top);
    const line = found.map((run) => `M${run.join("L")}`).join("");
    const area = found.map((run) => `M${run[0][0]},${HEIGHT}L${run.join("L")}V${HEIGHT}Z`).join("");
    return [h(`path.area.${tone}`, { d: area }), h(`path.line.${tone}`, { d: line })];
  });
  const readouts = series.map(({ field, tone, label }) => {
    const value = history.at(-1)?.[field];
    const name = label && h(`span.key.${tone}`, null, label);
    return h("span.readout", null, h("strong", null, value == null ? "–" : format(value)), name);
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
