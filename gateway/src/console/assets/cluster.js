// The executors, the queues and the journal.

import { get } from "./api.js";
import { h, live } from "./dom.js";
import { count, size } from "./format.js";
import { badge, bar, card, code, facts, heading, note, table } from "./widgets.js";

const slots = (used = 0, total = 0) => bar([["busy", used]], total, `${count(used)} of ${count(total)}`);

const problems = ({ problems = [] }) => problems.map((text) => h("p.problem", null, text));

/** The quotas that are shown, by their name in the API. */
const QUOTAS = { disk: "Disk", stored_size: "Stored calls", pending: "Pending calls", pending_size: "Size of pending calls" };

function quotaUse({ name, used = 0, limit = 0 }) {
  const amount = name === "pending" ? count : size;
  const tone = Number(used) >= 0.8 * Number(limit) ? "warn" : "busy";
  return bar([[tone, Number(used)]], Number(limit), `${amount(used)} of ${amount(limit)}`);
}

async function journalNodes() {
  const { nodes, term } = await get("journal-nodes");
  const columns = [
    ["Journal node", (node) => code(node.address)],
    ["Role", (node) => badge(node.reachable ? node.role : "unreachable")],
    ["Term", () => count(term), "number"],
    ["Entries behind", (node) => count(node.lagEntries), "number"],
  ];
  const leaderless = !nodes?.some((node) => node.role === "NODE_ROLE_LEADER");
  return [leaderless && h("p.problem", null, "The journal has no leader."), table(nodes, columns, "No nodes.")];
}

async function summary() {
  const cluster = await get("cluster");
  return [
    problems(cluster),
    facts({
      Executors: count(cluster.executors),
      "Slots in use": slots(cluster.usedSlots, cluster.slots),
      "Tasks running": count(cluster.tasks?.running),
      "Tasks waiting": count(cluster.tasks?.waiting),
    }),
  ];
}

/** The resource manager cannot answer while the journal has no leader, which is just when the nodes matter. */
export async function capacity() {
  const parts = await Promise.allSettled([summary(), journalNodes()]);
  if (parts.every(({ reason }) => reason?.absent)) throw parts[0].reason;
  return parts.map(({ value, reason }) => value ?? (!reason.absent && h("p.problem", null, reason.message)));
}

async function manager() {
  const { clusterName, activeManager, epoch, jobs, jobMemoryBytes, jobMemoryLimitBytes, ...work } = await get("cluster");
  const memory = `${size(jobMemoryBytes)} of ${size(jobMemoryLimitBytes)}`;
  const queues = [
    ["Queue", (queue) => queue.name],
    ["Weight", (queue) => count(queue.weight), "number"],
    ["Limit", (queue) => queue.concurrency || "none", "number"],
    ["Assigned", (queue) => count(queue.assigned), "number"],
    ["Waiting", (queue) => count(queue.waiting), "number"],
  ];
  const backlogs = [
    ["Durable calls to", (backlog) => backlog.backend],
    ["Pending", (backlog) => count(backlog.pending), "number"],
    ["Size", (backlog) => size(backlog.pendingBytes), "number"],
    ["Being delivered", (backlog) => count(backlog.delivering), "number"],
  ];
  const quotas = [
    ["Quota", (quota) => QUOTAS[quota.name]],
    ["Back end", (quota) => quota.backend ?? note("all")],
    ["In use", quotaUse],
  ];
  return [
    problems(work),
    facts({
      Cluster: clusterName,
      Active: code(activeManager),
      Epoch: count(epoch),
      "Jobs kept": count(jobs),
      "Job memory": bar([["busy", Number(jobMemoryBytes ?? 0)]], Number(jobMemoryLimitBytes ?? 0), memory),
    }),
    work.queues?.length > 0 && table(work.queues, queues),
    work.backlogs?.length > 0 && table(work.backlogs, backlogs),
    work.quotas?.length > 0 && table(work.quotas.filter((quota) => quota.name in QUOTAS), quotas),
  ];
}

async function executors() {
  const labels = ({ info }) => Object.entries(info.labels ?? {}).map(([name, value]) => `${name}=${value}`);
  const columns = [
    ["Executor", ({ info }) => code(info.executorId)],
    ["Address", ({ info }) => code(info.address)],
    ["Labels", (executor) => note(labels(executor).join(", "))],
    ["State", ({ state }) => badge(state)],
    ["Slots in use", ({ info, used }) => slots(used?.slots, info.capacity?.slots)],
    ["Queued", ({ queued }) => count(queued), "number"],
    ["Calls", ({ used }) => count(used?.calls), "number"],
  ];
  return table((await get("executors")).executors, columns, "No executor has registered.");
}

async function journals() {
  const page = await get("journals", { page_size: 100 });
  const columns = [
    ["Journal", (info) => code(info.journal)],
    ["Epoch", (info) => count(info.epoch), "number"],
    ["Last record", (info) => count(info.lastSequence), "number"],
    ["Size", (info) => size(info.sizeBytes), "number"],
  ];
  const more = page.nextPageToken && h("p.empty", null, "There are more; tidegate journal list shows them all.");
  return [table(page.journals, columns, "No journal has been created."), more];
}

export function cluster(signal) {
  return [
    heading("Cluster"),
    card("Resource manager", live(signal, manager)),
    card("Executors", live(signal, executors)),
    h("div.pair", null, card("Journal nodes", live(signal, journalNodes)), card("Journals", live(signal, journals))),
  ];
}
