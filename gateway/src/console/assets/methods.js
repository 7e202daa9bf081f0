// The list of methods, and a form to call one.

import { credentials, lines, send, statusOf } from "./api.js";
import { h, show } from "./dom.js";
import { example, fields } from "./example.js";
import { codeName, duration } from "./format.js";
import { Pane } from "./output.js";
import { address, badge, card, choice, code, heading, link, note, table } from "./widgets.js";

const LINES = "application/x-ndjson";
const MAX_LISTED = 400;

const isOwn = (service) => /^(tidegate|grpc\.health|grpc\.reflection)\./.test(service);

function list(api) {
  const found = Object.entries(api.paths).flatMap(([path, { post }]) => {
    // The rest are HTTP rules, which lead to the same methods.
    const [, service, name] = path.slice(api["x-tidegate-path-prefix"]?.length).match(/^\/([\w.]+)\/(\w+)$/) ?? [];
    if (!post || name !== post.summary) return [];
    const [[requestType, { schema }]] = Object.entries(post.requestBody.content);
    const streams = { requests: requestType === LINES, replies: LINES in post.responses[200].content };
    return { path, service, name, text: post.description, requestType, schema, streams };
  });
  return found.sort((a, b) => isOwn(a.service) - isOwn(b.service) || a.service.localeCompare(b.service));
}

/** Indents JSON as text, since parsing it would round large numbers. */
function indent(json) {
  let depth = 0;
  const line = () => `\n${"  ".repeat(Math.max(0, depth))}`;
  return json.replace(/"(?:[^"\\]|\\.)*"|\{\}|\[\]|[{}[\],:]/g, (token) => {
    if (token === "{" || token === "[") return depth++, token + line();
    if (token === "}" || token === "]") return depth--, line() + token;
    return token === "," ? token + line() : token === ":" ? ": " : token;
  });
}

function headersOf(method, metadata, durable) {
  // The token is for Tidegate's own services, and never goes to a back end.
  const headers = new Headers(method.service.startsWith("tidegate.") ? credentials() : {});
  for (const line of metadata.split("\n").filter((line) => line.trim())) {
    const [, name, value] = line.match(/^\s*([\w.-]+)\s*:([ -~]*)$/) ?? [];
    if (!name) throw new Error(`Write metadata as "name: value", in ASCII, not as: ${line}`);
    if (name.toLowerCase() === "authorization") headers.delete(name);
    headers.append(name, value);
  }
  if (durable) headers.set("tidegate-durable", durable);
  headers.set("content-type", method.requestType);
  return headers;
}

/** Shows the replies as they come, and gives the call's status. */
async function receive(method, response, pane) {
  if (!response.ok) return statusOf(response);
  for await (const line of lines(response)) {
    const { error, ...others } = method.streams.replies ? JSON.parse(line) : {};
    if (typeof error?.code === "number" && "message" in error && !Object.keys(others).length) return error;
    pane.add(`${indent(line)}\n`);
  }
  return { code: 0 };
}

function form(signal, api, method) {
  const { streams } = method;
  const start = JSON.stringify(example(api, method.schema), null, streams.requests ? 0 : 2);
  const request = h("textarea", { rows: 9, spellcheck: "false" }, start);
  const metadata = h("textarea", { rows: 9, spellcheck: "false", placeholder: "name: value" });
  const durable = choice("Durability", { "": "Ordinary call", wait: "Durable: wait", async: "Durable: async" });
  durable.hidden = isOwn(method.service) || streams.requests || streams.replies;
  const [outcome, pane] = [h("div.outcome", { role: "status" }), new Pane("Reply")];
  const stop = h("button", { type: "button", hidden: true }, "Stop");
  const submit = h("button.primary", null, "Send");
  const answer = h("details", { hidden: true });
  pane.element.hidden = true;

  async function call(event) {
    event.preventDefault();
    const [running, started] = [new AbortController(), performance.now()];
    stop.onclick = () => running.abort();
    [submit.disabled, stop.hidden, pane.element.hidden, answer.hidden] = [true, false, false, true];
    pane.clear();
    show(outcome, badge("running"));
    let status, job;
    try {
      const headers = headersOf(method, metadata.value, durable.value);
      const options = { method: "POST", headers, body: request.value, signal: AbortSignal.any([signal, running.signal]) };
      // Cookies are shared by all ports of a host, so they may be another application's. No back end gets them.
      options.credentials = method.service.startsWith("tidegate.") ? "same-origin" : "omit";
      const response = await fetch(method.path, options);
      const received = [...response.headers].map(([name, value]) => `${name}: ${value}`).join("\n");
      show(answer, h("summary", null, "Response metadata"), h("pre.command", null, received));
      [answer.hidden, job] = [false, response.headers.get("tidegate-job")];
      status = await receive(method, response, pane);
    } catch (error) {
      status = running.signal.aborted ? { code: 1 } : { code: 2, message: error.message };
    }
    if (status.message) pane.add(`${status.message}\n`, "stderr");
    if (status.details) pane.add(`${indent(JSON.stringify(status.details))}\n`, "remark");
    const took = note(duration((performance.now() - started) / 1000));
    show(outcome, badge(codeName(status.code), codeName(status.code)), took, job && link(["jobs", job], "Open its job"));
    [submit.disabled, stop.hidden] = [false, true];
  }

  const editors = h(
    "div.editors",
    null,
    h("label", null, streams.requests ? "Requests, one on each line" : "Request", request),
    h("label", null, "Metadata", metadata),
  );
  const actions = h("div.actions", null, submit, stop, durable, outcome);
  const content = h("form", { onsubmit: call }, method.text && h("p.hint", null, method.text), editors, actions);
  const columns = [["Field", ({ path }) => code(path)], ["Type", ({ type }) => type], ["", ({ text }) => note(text)]];
  return [
    card(method.path.slice(1), [content, pane.element, answer]),
    card("Request fields", table(fields(api, method.schema), columns, "The request has no fields.")),
  ];
}

function menu(methods, chosen, filter) {
  const matches = methods.filter(({ path }) => path.toLowerCase().includes(filter.toLowerCase()));
  const items = matches.slice(0, MAX_LISTED).map((method, index) => {
    const { service, name, streams } = method;
    const attributes = { href: address(["methods", service, name]), "aria-current": method === chosen && "page" };
    const item = h("a", attributes, name, (streams.requests || streams.replies) && note("stream"));
    return [service !== matches[index - 1]?.service && h("h3", { title: service }, service), item];
  });
  const rest = matches.length - items.length;
  return [items, rest > 0 && h("p.empty", null, `${rest} more; type to find them.`)];
}

/** Outlasts the view, which is made again for each method. */
let filter = "";

export function methods(signal, service, name) {
  const page = h("div.split", null, h("p.empty", null, "Loading…"));
  const load = async () => {
    const api = await (await send("/_tidegate/openapi.json")).json();
    const all = list(api);
    const chosen = all.find((method) => method.service === service && method.name === name);
    const items = h("div.menu", null, menu(all, chosen, filter));
    const oninput = (event) => show(items, menu(all, chosen, (filter = event.target.value)));
    const search = h("input", { type: "search", placeholder: "Filter", "aria-label": "Filter", value: filter, oninput });
    const missing = h("p.card.empty", null, service ? "The gateway has no schema for that method." : "Choose a method to call it.");
    const detail = h("div.stack", null, chosen ? form(signal, api, chosen) : missing);
    page.replaceChildren(h("section.card.index", null, search, items), detail);
    items.querySelector("[aria-current]")?.scrollIntoView({ block: "nearest" });
  };
  load().catch((error) => page.replaceChildren(h("p.problem", null, error.message)));
  return [heading("Methods"), page];
}
