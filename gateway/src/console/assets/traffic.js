// Turns the gateway's metrics into recent rates and latencies of the calls to back ends.

import { send } from "./api.js";
import { pause } from "./dom.js";

export const WINDOW_SECONDS = 120;
/** A point of a chart covers this many readings, which smooths it. */
const SMOOTHING = 5;
/** A table's figures cover this many. */
const RECENT = 10;
const SAMPLE = /^tidegate_gateway_(calls_total|call_duration_seconds_bucket)\{(.*)\} (\S+)$/gm;
const LABEL = /(\w+)="((?:[^"\\]|\\.)*)"/g;

/** The last few readings, oldest first. */
let readings = [];
/** The totals at each reading in the window, oldest first. */
export const history = [];

function parse(text) {
  const methods = new Map();
  for (const [, name, labelText, value] of text.matchAll(SAMPLE)) {
    const { backend, service, method, code, le } = Object.fromEntries([...labelText.matchAll(LABEL)].map((m) => m.slice(1)));
    const key = `${backend} ${service}/${method}`;
    if (!methods.has(key)) methods.set(key, { backend, service, method, calls: 0, errors: 0, buckets: new Map() });
    const counts = methods.get(key);
    if (name === "calls_total") {
      counts.calls += Number(value);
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

/** What the methods with these keys did over the last `span` readings. */
function summary(keys, span) {
  const [before, after] = [readings.at(-1 - span) ?? readings[0], readings.at(-1)];
  const buckets = new Map();
  let [calls, errors] = [0, 0];
  for (const key of keys) {
    const [then, now] = [before.methods.get(key), after.methods.get(key)];
    // A count that fell began again, with a restart or a reload.
    const base = then?.calls <= now.calls ? then : null;
    calls += now.calls - (base?.calls ?? 0);
    errors += now.errors - (base?.errors ?? 0);
    for (const [bound, count] of now.buckets) {
      buckets.set(bound, (buckets.get(bound) ?? 0) + count - (base?.buckets.get(bound) ?? 0));
    }
  }
  const seconds = after.time - before.time;
  const [p50, p99] = [quantile(buckets, 0.5), quantile(buckets, 0.99)];
  return { time: after.time, rate: calls && calls / seconds, failing: calls && errors / calls, p50, p99 };
}

const known = () => [...(readings.at(-1)?.methods ?? [])];

/** The recent figures of each method that has been called, busiest first. */
export function byMethod() {
  const rows = known().map(([key, counts]) => ({ ...counts, ...summary([key], RECENT) }));
  return rows.sort((a, b) => b.rate - a.rate || b.calls - a.calls);
}

export function ofBackend(name) {
  const keys = known().filter(([, { backend }]) => backend === name).map(([key]) => key);
  return keys.length ? summary(keys, RECENT) : { rate: 0, failing: 0 };
}

/** Why there are no figures, if the last reading failed. */
export let problem = null;

/** Reads the metrics every second, until `signal` aborts. */
export async function follow(signal) {
  while (!signal.aborted) {
    try {
      const methods = parse(await (await send("/_tidegate/metrics")).text());
      readings = [...readings.slice(-RECENT), { time: performance.now() / 1000, methods }];
      if (readings.length > 1) history.push(summary(methods.keys(), SMOOTHING));
      while (history[0]?.time < readings.at(-1).time - WINDOW_SECONDS) history.shift();
      problem = null;
    } catch (error) {
      problem = error;
    }
    await pause(1000);
  }
}
