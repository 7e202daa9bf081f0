// How the durable calls of each back end fare.

import { get } from "./api.js";
import { failure, h } from "./dom.js";
import { callsAddress } from "./filter.js";
import { compact, count, duration, percent, seconds } from "./format.js";
import * as traffic from "./traffic.js";
import { badge, card, code, link, table } from "./widgets.js";

function rows({ backlogs = [], failedCalls = {}, pauses = [] }) {
  const [pending, failed] = [new Map(backlogs.map((it) => [it.backend, it])), new Map(Object.entries(failedCalls))];
  const paused = pauses.map(({ backend }) => backend).filter(Boolean);
  const names = new Set([...pending.keys(), ...failed.keys(), ...paused, ...traffic.deliveredTo()]);
  return [...names].sort().map((backend) => ({
    ...pending.get(backend),
    ...traffic.ofBackend(backend).deliveries,
    backend,
    failed: failed.get(backend),
    pauses: pauses.filter((pause) => pause.backend === backend),
  }));
}

function name({ backend, pauses }) {
  const isWhole = pauses.some(({ method = "*" }) => method === "*");
  return h("span.named", null, code(backend), pauses.length > 0 && badge("paused", isWhole ? "paused" : "partly paused"));
}

const found = (number, conditions, kind) => (number ? h("a", { href: callsAddress(conditions), class: kind }, count(number)) : "0");

const COLUMNS = [
  ["Back end", name],
  ["Deliveries/s", ({ rate }) => compact(rate), "number"],
  ["Failing", ({ rate, failing }) => h("span", { class: failing ? "failing" : null }, rate ? percent(failing) : "–"), "number"],
  ["p99", ({ p99 }) => duration(p99), "number"],
  ["Backlog", ({ backend, pending }) => found(pending, { backend, state: "waiting,running" }), "number"],
  ["Oldest due", ({ oldestDue }) => duration(seconds(oldestDue) || null), "number"],
  ["Failed calls", ({ backend, failed }) => found(failed, { backend, state: "failed" }, "failing"), "number"],
];

/** Nothing, on a gateway that has no durable calls. */
export async function deliveryCard() {
  const content = await get("cluster").then(
    (cluster) => table(rows(cluster), COLUMNS, "No durable call is pending or has failed."),
    (error) => !error.absent && failure(error),
  );
  return content && card("Durable calls", content, link(["calls"], "Find calls"));
}
