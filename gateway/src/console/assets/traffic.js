// Turns the gateway's metrics into recent rates and latencies of each method's calls and deliveries.

import { send } from "./api.js";
import { pause } from "./dom.js";

/** The figures cover this many readings. */
const RECENT = 10;
const SAMPLE = /^tidegate_gateway_(call|deliver)(?:s_total|ies_total|y?_duration_seconds_bucket)\{(.*)\} (\S+)$/gm;
const LABEL = /(\w+)="((?:[^"\\]|\\.)*)"/g;

/** The last few readings, oldest first. */
let readings = [];

const noCounts = () => ({ total: 0, errors: 0, buckets: new Map() });

function parse(text) {
  const methods = new Map();
  for (const [, kind, labelText, value] of text.matchAll(SAMPLE)) {
    const { backend, service, method, code, le } = Object.fromEntries([...labelText.matchAll(LABEL)].map((m) => m.slice(1)));
    const key = `${backend} ${service}/${method}`;
    if (!methods.has(key)) methods.set(key, { backend, service, method, calls: noCounts(), deliveries: noCounts() });
    const counts = methods.get(key)[kind === "call" ? "calls" : "deliveries"];
    if (code) {
      counts.total += Number(value);
      if (code !== "OK") counts.errors += Number(value);
    } else {
      counts.buckets.set(le === "+Inf" ? Infinity : Number(le), Number(value));
    }
  }
  return methods;
}

/** As Prometheus does: linear within a bucket, and no higher than the last finite bound. */
function quantile(buckets, share) {
  const rank = share * (buckets.get(Infinity) ?? 0);
  let [floor, below] = [0, 0];
  for (const [bound, count] of rank > 0 ? buckets : []) {
    if (bound === Infinity) return floor;
    if (count >= rank) return floor + ((bound - floor) * (rank - below)) / (count - below);
    [floor, below] = [bound, count];
  }
  return null;
}

/** A rate takes two readings. */
export const hasFigures = () => readings.length > 1;

/** The recent "calls" or "deliveries" of the methods with these keys. */
function summary(keys, kind) {
  if (!hasFigures()) return { rate: null, failing: null, p99: null };
  const [before, after] = [readings[0], readings.at(-1)];
  const buckets = new Map();
  let [total, errors] = [0, 0];
  for (const key of keys) {
    const [then, now] = [before.methods.get(key)?.[kind], after.methods.get(key)[kind]];
    // A count that fell began again, with a restart or a reload.
    const base = then?.total <= now.total ? then : noCounts();
    total += now.total - base.total;
    errors += now.errors - base.errors;
    for (const [bound, count] of now.buckets) {
      buckets.set(bound, (buckets.get(bound) ?? 0) + count - (base.buckets.get(bound) ?? 0));
    }
  }
  return { rate: total && total / (after.time - before.time), failing: total && errors / total, p99: quantile(buckets, 0.99) };
}

const figures = (keys) => ({ ...summary(keys, "calls"), deliveries: summary(keys, "deliveries") });

const known = () => [...(readings.at(-1)?.methods ?? [])];

/** The recent figures of each method that has been called, busiest first. */
export function byMethod() {
  const rows = known().map(([key, method]) => ({ ...method, ...figures([key]) }));
  return rows.sort((a, b) => b.rate + b.deliveries.rate - a.rate - a.deliveries.rate || b.calls.total - a.calls.total);
}

export const ofBackend = (name) => figures(known().filter(([, { backend }]) => backend === name).map(([key]) => key));

/** The back ends that this gateway has delivered durable calls to. */
export const deliveredTo = () => known().filter(([, { deliveries }]) => deliveries.total).map(([, { backend }]) => backend);

/** Why there are no figures, if the last reading failed. */
export let problem = null;

/** Reads the metrics every second, until `signal` aborts. */
export async function follow(signal) {
  while (!signal.aborted) {
    try {
      const methods = parse(await (await send("/_tidegate/metrics")).text());
      readings = [...readings.slice(-RECENT), { time: performance.now() / 1000, methods }];
      problem = null;
    } catch (error) {
      readings = [];
      problem = error;
    }
    await pause(1000);
  }
}
