// The pauses of deliveries, and the ways to begin and end one.

import { get, post } from "./api.js";
import { openDialog } from "./dialog.js";
import { h, live } from "./dom.js";
import { moment } from "./format.js";
import { badge, refusal } from "./widgets.js";

function subject({ backend, method }) {
  const parts = [method && [" of ", h("code", null, method)], backend && [" to ", h("code", null, backend)]];
  return ["Deliveries", parts.filter(Boolean)];
}

/** A notice for each pause that is in force. */
export function pauses(signal) {
  const refused = refusal();
  const notice = ({ backend, method, startTime }) => {
    const onclick = () => refused.unless(post("calls:resume", { backend, method })).then(notices.refresh);
    const text = h("span", null, subject({ backend, method }), ` have been paused since ${moment(startTime)}.`);
    return h("div.notice.warn", null, badge("paused"), text, h("button", { onclick }, "Resume"));
  };
  // What else the page shows says why the cluster cannot be read.
  const notices = live(signal, async () => (await get("cluster").catch(() => ({}))).pauses?.map(notice));
  notices.replaceChildren();
  return Object.assign(h("div.stack.pauses", null, notices, refused), { refresh: notices.refresh });
}

/** Starts with the back end and the method of the filter in `query`. */
export function askToPause(signal, query, onchange) {
  const [backend, method] = ["backend", "method"].map((name) => h("input", { value: query.get(name), placeholder: "any" }));
  const refused = refusal();
  const onsubmit = async (event) => {
    event.preventDefault();
    const request = { backend: backend.value.trim(), method: method.value.trim() };
    if (await refused.unless(post("calls:pause", request))) close(), onchange();
  };
  const form = h(
    "form.stack",
    { onsubmit },
    h("p.hint", null, "No more deliveries start. Calls are still accepted, and do not expire meanwhile."),
    h("label", null, "Back end", backend),
    h("label", null, "Method", method),
    refused,
    h("div.actions", null, h("button", { type: "button", onclick: () => close() }, "Close"), h("button.primary", null, "Pause")),
  );
  const { close } = openDialog(signal, "Pause deliveries", form);
}
