// The order keys and the groups that have calls due.

import { get } from "./api.js";
import { callLink } from "./call.js";
import { h, live } from "./dom.js";
import { callsAddress } from "./filter.js";
import { count, elapsed, words } from "./format.js";
import { card, choice, code, note, table } from "./widgets.js";

const ROWS = 10;
const REFRESH = 5000;

function backlogCard(signal, backend, { title, column, condition }) {
  const pending = (name) => callsAddress({ ...(backend && { backend }), [condition]: name, state: "waiting,running" });
  const doing = ({ detail, state }) => h("span.hint.line", { title: detail }, detail || words(state));
  const columns = [
    [column, ({ name }) => (name ? h("a", { href: pending(name) }, code(name)) : note("anonymous")), "short"],
    ["Calls", ({ calls }) => count(calls), "number"],
    ["Age", ({ first }) => elapsed(first?.submitTime), "number"],
    ["First", ({ first }) => first && callLink(first)],
    ["Detail", ({ first }) => first && doing(first), "rest"],
  ];
  const order = choice(`Order of ${title}`, { "": "Largest first", true: "Oldest first" }, () => list.refresh());
  const render = async () => {
    const query = { backend, groups: condition === "group", oldest_first: order.value, limit: ROWS };
    const { backlogs, total } = await get("backlogs", query);
    return [table(backlogs, columns, "None has calls due."), total > ROWS && h("p.more", null, `${ROWS} of ${count(total)}`)];
  };
  const list = live(signal, render, REFRESH);
  return card(title, list, order);
}

/** Counts only the calls to `backend`, if that is given. */
export function backlogs(signal, backend) {
  const keys = { title: "Keys with a backlog", column: "Order key", condition: "order-key" };
  const groups = { title: "Groups with a backlog", column: "Group", condition: "group" };
  return h("div.pair", null, [keys, groups].map((kind) => backlogCard(signal, backend, kind)));
}
