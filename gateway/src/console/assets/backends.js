// The back ends, their replicas and the routes to them.

import { get } from "./api.js";
import { h, live } from "./dom.js";
import { compact, count, duration, percent, words } from "./format.js";
import * as traffic from "./traffic.js";
import { badge, bar, card, code, facts, heading, note, table } from "./widgets.js";

const NONE = "No back ends. Start the gateway with --backend, or list them in its --config file.";

const serving = ({ replicas = [] }) => replicas.filter(({ state }) => state === "REPLICA_STATE_SERVING").length;

function health(backend) {
  const { replicas = [] } = backend;
  if (serving(backend)) return serving(backend) === replicas.length ? "healthy" : "degraded";
  return replicas.some(({ state }) => state === "REPLICA_STATE_UNCHECKED") ? "connecting" : "down";
}

function replicaBar(backend) {
  const total = backend.replicas?.length ?? 0;
  return bar([["good", serving(backend)], ["bad", total - serving(backend)]], total, `${serving(backend)} of ${total}`);
}

/** An async call is OK once it is accepted, so its method may fail only in its deliveries. */
function errors({ failing, deliveries }) {
  if (deliveries.failing > failing) return h("span.failing", null, `${percent(deliveries.failing)} of deliveries`);
  return h("span", { class: failing ? "failing" : null }, percent(failing));
}

/** The columns for the recent traffic that `of` gives for a row. */
export const trafficColumns = (of) => [
  ["Calls/s", (row) => compact(of(row).rate), "number"],
  ["Errors", (row) => errors(of(row)), "number"],
  ["p99", (row) => duration(of(row).p99), "number"],
];

function problems({ configError, problems = [] }) {
  const refused = configError && `The configuration file was refused, and an older one is in force: ${configError}`;
  return [refused, ...problems].filter(Boolean).map((text) => h("p.problem", null, text));
}

export async function backendTable() {
  const gateway = await get("gateway");
  const columns = [
    ["Back end", ({ name }) => code(name)],
    ["Health", (backend) => badge(health(backend))],
    ["Replicas", replicaBar],
    ...trafficColumns(({ name }) => traffic.ofBackend(name)),
  ];
  return [problems(gateway), table(gateway.backends, columns, NONE)];
}

function backendCard(backend) {
  const recent = traffic.ofBackend(backend.name);
  const services = [...(backend.services ?? []), ...(backend.fallback ? ["any that no other claims"] : [])];
  const summary = facts({
    "Calls a second": compact(recent.rate),
    Errors: errors(recent),
    p99: duration(recent.p99),
    "In flight": count(backend.calls),
    Queued: count(backend.queuedCalls),
    Schema: words(backend.schemaSource),
    Versions: backend.versions,
    Services: services.length ? h("span.tags", null, services.map((service) => h("code", null, service))) : null,
  });
  const columns = [
    ["Replica", ({ address }) => code(address)],
    ["State", ({ state, detail }) => [badge(state), note(detail)]],
    ["In flight", ({ calls }) => count(calls), "number"],
    ["Connections", ({ connections }) => count(connections), "number"],
  ];
  const replicas = h("div.replicas", null, table(backend.replicas, columns, "No address has been resolved."));
  return card(backend.name, [summary, replicas], badge(health(backend)));
}

function routeTable({ routes, guarded }) {
  const targets = ({ backends = {} }) => {
    const named = Object.entries(backends);
    return named.map(([name, weight]) => (named.length > 1 ? `${name} (${weight})` : name)).join(", ");
  };
  const listed = table(routes, [
    ["Service or path", ({ service, path }) => code(path || service)],
    ["Method", ({ method, path }) => !path && code(method)],
    ["Authority", ({ authority }) => code(authority)],
    ["Metadata", ({ metadataNames = [] }) => code(metadataNames.join(", "))],
    ["Back ends", (route) => targets(route) || note("the one that claims it")],
    ["Mirror", ({ mirror }) => mirror],
    ["Guard", ({ guard }) => guard],
  ]);
  return [listed, guarded && h("p.empty", null, "A call that matches no route is refused.")];
}

export function backends(signal) {
  const page = live(signal, async () => {
    const gateway = await get("gateway");
    const cards = gateway.backends?.map(backendCard) ?? h("p.empty", null, NONE);
    return [problems(gateway), cards, gateway.routes?.length > 0 && card("Routes", routeTable(gateway))];
  });
  return [heading("Back ends"), page];
}
