// The first page: traffic, and a short form of every other page.

import { get } from "./api.js";
import { backendTable, trafficColumns } from "./backends.js";
import { chart } from "./chart.js";
import { capacity } from "./cluster.js";
import { deliveryCard } from "./deliveries.js";
import { failure, h, live } from "./dom.js";
import { compact, duration, percent, seconds } from "./format.js";
import { jobTable } from "./jobs.js";
import { pauses } from "./pauses.js";
import * as traffic from "./traffic.js";
import { card, code, link, note, table } from "./widgets.js";

const ROWS = 5;
/** A share of errors covers this many intervals, since one may have only a few calls. */
const SMOOTHING = 6;

/** Ages count from the last interval, since the browser's clock may not agree with the gateway's. */
async function history() {
  const { intervals = [] } = await get("gateway/traffic");
  const between = (start, end) => (Date.parse(end) - Date.parse(start)) / 1000;
  return intervals.map(({ startTime, endTime, calls = {}, deliveries = {} }, index) => ({
    index,
    age: between(endTime, intervals.at(-1).endTime),
    seconds: between(startTime, endTime),
    calls,
    deliveries,
  }));
}

async function charts() {
  const points = await history();
  const kinds = points.some(({ deliveries }) => Number(deliveries.count)) ? ["calls", "deliveries"] : ["calls"];
  const series = (tones, of) => kinds.map((kind, index) => ({ of: of(kind), tone: tones[index], label: kinds.length > 1 && kind }));
  const rate = (kind) => (point) => Number(point[kind].count ?? 0) / point.seconds;
  const failing = (kind) => ({ index }) => {
    const recent = points.slice(Math.max(0, index + 1 - SMOOTHING), index + 1);
    const sum = (field) => recent.reduce((total, point) => total + Number(point[kind][field] ?? 0), 0);
    return sum("count") ? sum("errors") / sum("count") : null;
  };
  // A gateway that has seen only deliveries shows their latency.
  const timed = points.some(({ calls }) => Number(calls.count)) ? "calls" : kinds.at(-1);
  const latency = (label, tone) => ({ of: (point) => seconds(point[timed][label]), tone, label });
  return h(
    "div.charts",
    null,
    chart("Calls a second", points, series(["good", "busy"], rate), { format: compact, least: 1 }),
    chart("Errors", points, series(["warn", "bad"], failing), { format: percent, least: 0.009, most: 1 }),
    chart(timed === "calls" ? "Latency" : "Latency of deliveries", points, [latency("p50", "busy"), latency("p99", "warn")], { format: duration, least: 0.0009 }),
  );
}

const shortName = (service) => service.split(".").pop();

/** A service keeps its package if another among `rows` has the same name. */
function methodName({ backend, service, method }, rows) {
  if (service === "unknown") return note(backend ? `unknown methods of ${backend}` : "calls that had no back end");
  const isShared = rows.some((row) => row.service !== service && shortName(row.service) === shortName(service));
  return link(["methods", service, method], code(`${isShared ? service : shortName(service)}/${method}`));
}

function busiest() {
  if (traffic.problem) return failure(traffic.problem);
  if (!traffic.hasFigures()) return note("Measuring…");
  const rows = traffic.byMethod().slice(0, ROWS);
  const columns = [["Method", (row) => methodName(row, rows)], ...trafficColumns((row) => row)];
  return table(rows, columns, "No call has gone to a back end yet.");
}

/** Made together, so that their figures agree. */
async function trafficTables() {
  const backends = card("Back ends", await backendTable(), link(["backends"], "Replicas"));
  return h("div.pair", null, backends, card("Busiest methods", busiest(), link(["methods"], "Try a call")));
}

export function overview(signal) {
  const recentJobs = async () => jobTable((await get("jobs", { page_size: ROWS })).jobs, { brief: true });
  return [
    pauses(signal),
    live(signal, charts),
    live(signal, deliveryCard),
    live(signal, trafficTables),
    h(
      "div.pair",
      null,
      card("Recent jobs", live(signal, recentJobs), link(["jobs"], "All jobs")),
      card("Cluster", live(signal, capacity), link(["cluster"], "Executors and nodes")),
    ),
  ];
}
