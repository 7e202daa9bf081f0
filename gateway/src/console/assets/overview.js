// The first page: traffic, and a short form of every other page.

import { get } from "./api.js";
import { backendTable, trafficColumns } from "./backends.js";
import { chart } from "./chart.js";
import { capacity } from "./cluster.js";
import { h, live } from "./dom.js";
import { compact, duration, percent } from "./format.js";
import { jobTable } from "./jobs.js";
import * as traffic from "./traffic.js";
import { card, code, link, note, table } from "./widgets.js";

const ROWS = 5;

async function charts() {
  if (traffic.problem) throw traffic.problem;
  const latencies = [{ field: "p50", tone: "busy", label: "p50" }, { field: "p99", tone: "warn", label: "p99" }];
  return h(
    "div.charts",
    null,
    chart("Calls a second", [{ field: "rate", tone: "good" }], compact, 1),
    chart("Errors", [{ field: "failing", tone: "bad" }], percent, 0.009),
    chart("Latency", latencies, duration, 0.0009),
  );
}

function methodName({ backend, service, method }) {
  if (service === "unknown") return note(backend ? `unknown methods of ${backend}` : "calls that had no back end");
  return link(["methods", service, method], code(`${service.split(".").pop()}/${method}`));
}

function busiest() {
  const columns = [["Method", methodName], ...trafficColumns((row) => row)];
  return table(traffic.byMethod().slice(0, ROWS), columns, "No call has gone to a back end yet.");
}

/** Made together, so that their figures agree. */
async function trafficTables() {
  const backends = card("Back ends", await backendTable(), link(["backends"], "Replicas"));
  return h("div.pair", null, backends, card("Busiest methods", busiest(), link(["methods"], "Try a call")));
}

export function overview(signal) {
  const recentJobs = async () => jobTable((await get("jobs", { page_size: ROWS })).jobs, { brief: true });
  return [
    live(signal, charts, 1000),
    live(signal, trafficTables),
    h(
      "div.pair",
      null,
      card("Recent jobs", live(signal, recentJobs), link(["jobs"], "All jobs")),
      card("Cluster", live(signal, capacity), link(["cluster"], "Executors and nodes")),
    ),
  ];
}
