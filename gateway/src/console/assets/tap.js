// Live calls, with their messages.

import { ApiError, lines, send } from "./api.js";
import { h, pause, show } from "./dom.js";
import { count, duration, seconds } from "./format.js";
import { badge, code, heading, link, note, table } from "./widgets.js";

const MAX_CALLS = 200;
/** For each call. The latest are kept. */
const MAX_MESSAGES = 50;
const MAX_CHARACTERS = 2000;

/** A gateway may be set to write fields as their protos name them. Users' keys, one level down, stay as they are. */
const camelCase = (object = {}) =>
  Object.fromEntries(Object.entries(object).map(([name, it]) => [name.replace(/_(.)/g, (_, c) => c.toUpperCase()), it]));

function line({ isReply, size = 0, content, notShown }) {
  const text = notShown ? `(${count(size)} bytes; ${notShown})` : JSON.stringify(content);
  return `${isReply ? "<" : ">"} ${text.slice(0, MAX_CHARACTERS)}${text.length > MAX_CHARACTERS ? "…" : ""}`;
}

function messages({ lines, missed, error, metadata }) {
  const text = [missed > 0 && `(${count(missed)} more messages)`, ...lines, error && `! ${error}`].filter(Boolean);
  const title = Object.entries(metadata ?? {}).map(([name, value]) => `${name}: ${value}`).join("\n");
  return h("pre.messages", { title }, text.join("\n"));
}

const stacked = (...parts) => parts.filter(Boolean).map((part) => h("div", null, part));

const COLUMNS = [
  ["Time", (call) => stacked(new Date(call.startTime).toLocaleTimeString(), call.duration && note(duration(seconds(call.duration))))],
  ["Method", (call) => stacked(code(call.method.slice(1)), note(call.protocol), call.jobId && link(["jobs", call.jobId], "Its job"))],
  ["Status", (call) => (call.code ? badge(call.code, call.code) : badge("running"))],
  ["Caller", (call) => stacked(call.caller, note(call.peer))],
  ["Replica", (call) => stacked(call.backend, note(call.replica))],
  ["Messages", messages, "rest"],
];

/** Adds a response's part of a call to `calls`. */
function merge(calls, part) {
  const earlier = calls.get(part.number) ?? { lines: [], missed: 0, metadata: part.metadata };
  const all = [...earlier.lines, ...(part.messages ?? []).map(camelCase).map(line)];
  const missed = earlier.missed + Number(part.droppedMessages ?? 0) + Math.max(0, all.length - MAX_MESSAGES);
  calls.set(part.number, { ...part, messages: null, metadata: earlier.metadata, lines: all.slice(-MAX_MESSAGES), missed });
  if (calls.size > MAX_CALLS) calls.delete(calls.keys().next().value);
}

export function tap(signal) {
  const field = (label, placeholder) => h("input", { "aria-label": label, placeholder, spellcheck: "false" });
  const [method, backend, codes] = [field("Method", "Method, such as Get*"), field("Back end", "Back end"), field("Codes", "Codes")];
  const [button, state, list] = [h("button.primary", null, "Start"), h("p.hint", { role: "status" }), h("div.tap")];
  let running = null;

  async function watch(stop) {
    const [calls, query] = [new Map(), new URLSearchParams({ method: method.value.trim(), backend: backend.value.trim() })];
    for (const name of codes.value.split(/[ ,]+/).filter(Boolean)) query.append("codes", name);
    let [place, dropped, drawing] = ["", 0, null];
    const draw = () => {
      drawing = null;
      show(list, table([...calls.values()].reverse(), COLUMNS, "No call has come yet."));
      if (!stop.aborted) show(state, place, dropped > 0 && ` ${count(dropped)} calls came too fast to be shown.`);
    };
    for await (const text of lines(await send(`/tidegate/v1/gateway/tap?${query}`, { signal: stop }))) {
      const { error, gateway, call, droppedCalls } = camelCase(JSON.parse(text));
      if (error) throw new ApiError(error);
      if (gateway) place = `Showing the calls of the gateway on ${gateway.host} (${gateway.addresses}), and of no other.`;
      if (call) merge(calls, camelCase(call));
      dropped += Number(droppedCalls ?? 0);
      drawing ??= pause(250).then(draw);
    }
  }

  async function toggle(event) {
    event.preventDefault();
    if (running) return running.abort();
    running = new AbortController();
    button.textContent = "Stop";
    const failure = await watch(AbortSignal.any([signal, running.signal])).catch((error) => !running.signal.aborted && error);
    running.abort();
    show(state, failure ? h("span.problem", null, failure.message) : "Stopped.");
    [running, button.textContent] = [null, "Start"];
  }

  show(state, "Shows calls as they happen, with credentials and redacted fields hidden. It needs the scope admin.");
  return [heading("Tap"), h("section.card", null, h("form.tap", { onsubmit: toggle }, method, backend, codes, button, state), list)];
}
