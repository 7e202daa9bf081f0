// A filter of calls. The address holds it, under the names of the flags of `tidegate call`.

import { h } from "./dom.js";
import { CODES } from "./format.js";

/** Each name in the address, with its label, its field in a CallFilter, and an example. */
const CONDITIONS = new Map([
  ["backend", ["Back end", "backend"]],
  ["method", ["Method", "method", "Charge, or shop.*/*"]],
  ["code", ["Code", "codes", "INTERNAL,UNKNOWN"]],
  ["since", ["Since", "since", "2h, or an RFC 3339 time"]],
  ["until", ["Until", "until", "10m, or an RFC 3339 time"]],
  ["caller", ["Caller", "caller"]],
  ["key", ["Idempotency key", "idempotencyKey"]],
  ["order-key", ["Order key", "orderKey"]],
  ["group", ["Group", "group"]],
  ["where", ["Where", "fields", "customer.id=c-7"]],
  ["state", ["State", "states"]],
]);
const STATES = ["waiting", "running", "succeeded", "failed", "cancelled", "timed-out", "lost", "expired", "dependency-failed"];
const SECONDS = { s: 1, sec: 1, m: 60, min: 60, h: 3600, hour: 3600, d: 86400, day: 86400, w: 604800, week: 604800 };
const RFC_3339 = /^\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:\d\d)$/i;

/** The address of the calls that meet `conditions`, such as { state: "failed" }. */
export const callsAddress = (conditions) => `#/calls?${new URLSearchParams(conditions)}`.replace(/\?$/, "");

const items = (text) => text.split(",").map((item) => item.trim());

/** `Date` takes 30 February for a day in March. */
const isRealDay = (text) => new Date(text.slice(0, 10)).getUTCDate() === Number(text.slice(8, 10));

function time(name, text) {
  const seconds = ([, number, unit]) => number * (SECONDS[unit] ?? SECONDS[unit.replace(/(?<=..)s$/, "")]);
  const ago = /^(\d+ ?[a-z]+ ?)+$/.test(text) && [...text.matchAll(/(\d+) ?([a-z]+)/g)].map(seconds);
  const date = new Date(ago ? Date.now() - 1000 * ago.reduce((a, b) => a + b) : RFC_3339.test(text) && isRealDay(text) ? text : NaN);
  if (date.getTime() >= 0) return date.toISOString();
  throw new Error(`"${text}" is no time for ${name}; write how long ago, such as 2h, or a time with its zone, such as 2031-05-04T09:00:00Z`);
}

function state(name) {
  if (!STATES.includes(name)) throw new Error(`"${name}" is no state; the states are ${STATES.join(", ")}`);
  return `TASK_STATE_${name.toUpperCase().replaceAll("-", "_")}`;
}

/** The CallFilter of an address's query. A mistake throws, since to ignore it would widen what is acted on. */
export function callFilter(query) {
  const filter = {};
  for (const [name, text] of query) {
    if (!CONDITIONS.has(name)) throw new Error(`"${name}" is no filter; the filters are ${[...CONDITIONS.keys()].join(", ")}`);
    if (!text) throw new Error(`The filter ${name} has no value.`);
    const [, field] = CONDITIONS.get(name);
    const more = name === "where" ? [text] : name === "code" ? items(text) : name === "state" && items(text).map(state);
    if (more) filter[field] = [...(filter[field] ?? []), ...more];
    else if (field in filter) throw new Error(`The filter ${name} is given twice.`);
    else filter[field] = name === "since" || name === "until" ? time(name, text) : text;
  }
  return filter;
}

/** A CallFilter as the parameters of a GET. */
export const asParameters = (filter) => Object.fromEntries(Object.entries(filter).map(([name, it]) => [`filter.${name}`, it]));

/** The form starts with `query`. `onedit` hears whether it differs from that, and `onsearch` gets the new address. */
export function filterForm(query, { onedit, onsearch }) {
  const field = (name, value) => {
    const [label, , placeholder] = CONDITIONS.get(name);
    const input = h("input", { name, value, placeholder, list: name === "code" && "codes", spellcheck: "false" });
    return h("label", null, label, input);
  };
  const single = [...CONDITIONS.keys()].filter((name) => name !== "where" && name !== "state");
  const fields = h(
    "div.fields",
    null,
    single.map((name) => field(name, query.getAll(name).join(","))),
    (query.has("where") ? query.getAll("where") : [""]).map((value) => field("where", value)),
  );
  const chosen = query.getAll("state").flatMap(items);
  const box = (value) => h("label", null, h("input", { type: "checkbox", name: "state", value, checked: chosen.includes(value) }), value);
  const addWhere = () => fields.appendChild(field("where", "")).querySelector("input").focus();
  const typed = () => callsAddress([...new FormData(form)].map(([name, text]) => [name, text.trim()]).filter(([, text]) => text));
  const form = h(
    "form.filter",
    { role: "search", autocomplete: "off", oninput: () => onedit(typed() !== start) },
    fields,
    h(
      "div.actions",
      null,
      h("div.boxes", { role: "group", "aria-label": "State" }, STATES.map(box)),
      h("button", { type: "button", onclick: addWhere }, "Add a field"),
      h("button", { type: "button", onclick: () => onsearch(callsAddress()) }, "Clear"),
      h("button.primary", null, "Search"),
    ),
    h("datalist", { id: "codes" }, CODES.map((value) => h("option", { value }))),
  );
  form.onsubmit = (event) => (event.preventDefault(), onsearch(typed()));
  const start = typed();
  return form;
}
