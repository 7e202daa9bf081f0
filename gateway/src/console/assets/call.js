// One durable call: why it waits, its request and reply, and its attempts.

import { get, post } from "./api.js";
import { openDialog } from "./dialog.js";
import { h, live } from "./dom.js";
import { callsAddress } from "./filter.js";
import { count, elapsed, moment, result, textOf } from "./format.js";
import { badge, card, code, facts, heading, link, note, refusal, table } from "./widgets.js";

export function callLink({ jobId, index = 0, inJob }) {
  return link(inJob ? ["calls", jobId, index] : ["calls", jobId], code(jobId.slice(0, 8) + (inJob ? `/${index}` : "")));
}

/** "/shop.v1.Orders/Create" shows as "Orders/Create". */
export const methodName = (path = "") => h("code", { title: path }, path.replace(/^\/([^/]*\.)?/, ""));

/** The state, and the back end's last answer if that was an error. */
export const standing = ({ state, code }) => [badge(state), code && code !== "OK" ? h("span.answer", null, code) : null];

const json = (value, label) => h("pre.json", { "aria-label": label, tabindex: 0 }, JSON.stringify(value, null, 2));

function body(value, bytes, label) {
  if (value !== undefined) return json(value, label);
  return [h("p.empty", null, "No schema at hand reads it. These are its bytes, in base64."), json(bytes ?? "", label)];
}

function request({ request, rawRequest = {}, hasUnknownFields }) {
  const lines = rawRequest.metadata?.map(({ name, value }) => `${name}: ${textOf(value)}`).join("\n");
  const more = hasUnknownFields && h("p.hint", null, "It also has fields that its schema lacks.");
  return [body(request, rawRequest.body, "Request"), more, lines && h("pre.json.hint", { "aria-label": "Metadata" }, lines)];
}

function reply({ call, response, attempts }) {
  const outcome = attempts?.findLast((attempt) => attempt.outcome)?.outcome;
  if (call.state === "TASK_STATE_SUCCEEDED") return body(response, outcome?.reply?.body, "Reply");
  if (!outcome?.reply) return h("p.empty", null, "The back end has not answered.");
  return json({ code: call.code, message: outcome.reply.message }, "Reply");
}

function summary(call) {
  const others = (name, value) => value && h("a", { href: callsAddress({ [name]: value }) }, code(value));
  const identity = facts({
    State: h("span", { role: "status" }, standing(call)),
    Id: code(call.jobId),
    "Back end": others("backend", call.backend),
    Caller: others("caller", call.caller),
    "Idempotency key": others("key", call.idempotencyKey),
    "Order key": others("order-key", call.orderKey),
    Group: others("group", call.group),
  });
  const course = facts({
    Accepted: moment(call.submitTime),
    Ended: call.endTime && moment(call.endTime),
    Deliveries: `${count(call.attemptCount)}${call.atMostOnce ? ", at most once" : ""}`,
    [call.state === "TASK_STATE_WAITING" ? "Why it waits" : "Detail"]: call.detail,
  });
  return [identity, course];
}

const ATTEMPTS = [
  ["Attempt", ({ number }) => number],
  ["Started", ({ startTime }) => moment(startTime)],
  ["Time", ({ startTime, endTime }) => elapsed(startTime, endTime), "number"],
  ["Result", ({ outcome }) => (outcome ? note(result(outcome)) : badge("running")), "rest"],
];

export function call(signal, id, index) {
  const refused = refusal();
  const act = (verb, { jobId }) => refused.unless(post(`jobs/${jobId}/${verb}`)).then(page.refresh);

  function retry(call) {
    if (!call.atMostOnce || !call.attemptCount) return act("retry", call);
    const { close } = openDialog(
      signal,
      "Send it again?",
      h("p", null, "This call is for at most one delivery, and it may have run."),
      h(
        "div.actions",
        null,
        h("button", { onclick: () => close() }, "Close"),
        h("button.primary", { onclick: () => (close(), act("retry", call)) }, "Send again"),
      ),
    );
  }

  async function render() {
    const details = await get(`calls/${encodeURIComponent(id)}/details`, { index });
    const { call } = details;
    const isPending = ["TASK_STATE_WAITING", "TASK_STATE_RUNNING"].includes(call.state);
    const buttons = !call.inJob && [
      h("button", { disabled: isPending || call.state === "TASK_STATE_SUCCEEDED", onclick: () => retry(call) }, "Retry"),
      h("button.danger", { disabled: !isPending, onclick: () => act("cancel", call) }, "Cancel"),
    ];
    return [
      heading(call.method?.slice(1) ?? "Call", buttons || link(["jobs", call.jobId], `Task ${call.index ?? 0} of a job`)),
      h("section.card", null, summary(call)),
      h("div.pair", null, card("Request", request(details)), card("Reply", reply(details))),
      card("Attempts", table(details.attempts, ATTEMPTS, "It has not been delivered.")),
    ];
  }

  const page = live(signal, render);
  return [refused, page];
}
