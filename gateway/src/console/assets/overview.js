// The first page: traffic, and a short form of every other page.

import { get } from "./api.js";
import { backendTable, trafficColumns } from "./backends.js";
import { chart } from "./chart.js";
import { capacity } from "./cluster.js";
import { h, live } from "./dom.js";
import { compact, duration, percent } from "./format.js";
import { jobTable } from "./jobs.js";
import * as traffic from "./traffic.js";
import { card, code, link, table } from "./widgets.js";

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

async function busiest() {
  const name = ({ service, method }) => link(["methods", service, method], code(`${service.split(".").pop()}/${method}`));
  const columns = [["Method", name], ...trafficColumns((row) => row)];
  return table(traffic.byMethod().slice(0, ROWS), columns, "No call has gone to a back end yet.");
}

export function overview(signal) {
  const recentJobs = async () => jobTable((await get("jobs", { page_size: ROWS })).jobs, { brief: true });
  return [
    live(signal, charts, 1000),
    h(
      "div.pair",
      null,
      card("Back ends", live(signal, backendTable), link(["backends"], "Replicas")),
      card("Busiest methods", live(signal, busiest), link(["methods"], "Try a call")),
      card("Recent jobs", live(signal, recentJobs), link(["jobs"], "All jobs")),
      card("Cluster", live(signal, capacity), link(["cluster"], "Executors and nodes")),
    ),
  ];
}
