// Builds the page. Strings only ever become text nodes, so no name, output or error can become markup.

const SVG_TAGS = new Set(["svg", "path", "rect", "line", "g", "text"]);
const HANDLERS = ["onclick", "oninput", "onchange", "onsubmit", "onkeydown"];

const nodes = (children) => children.flat(Infinity).filter((child) => child != null && child !== false);

/** An element, such as h("a.button", { href }, "Open"). Children that are null or false are left out. */
export function h(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  if (classes.length) element.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (HANDLERS.includes(name)) element[name] = value;
    else if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...nodes(children));
  return element;
}

/** Makes `children` the content of `parent`. Nodes that did not change are kept, with their focus and selection. */
export function show(parent, ...children) {
  const wanted = nodes(children).map((child) => (child instanceof Node ? child : new Text(child)));
  wanted.forEach((next, index) => {
    const current = parent.childNodes[index];
    if (!current) parent.append(next);
    else if (current.nodeName !== next.nodeName) current.replaceWith(next);
    else if (current instanceof Element) revise(current, next);
    else if (current.data !== next.data) current.data = next.data;
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

function revise(element, next) {
  for (const name of element.getAttributeNames()) {
    if (!next.hasAttribute(name)) element.removeAttribute(name);
  }
  for (const { name, value } of next.attributes) {
    if (element.getAttribute(name) !== value) element.setAttribute(name, value);
  }
  for (const name of HANDLERS) element[name] = next[name];
  show(element, ...next.childNodes);
}

export const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

export const failure = (error) => h(error.absent ? "p.empty" : "p.problem", null, error.message);

/** Shows what `render` gives, or why it failed, again and again until `signal` aborts. `refresh()` does so now. */
export function live(signal, render, milliseconds = 2000) {
  const element = h("div.live", null, h("p.empty", null, "Loading…"));
  let latest = 0;
  element.refresh = async () => {
    const turn = ++latest;
    const content = await render().catch(failure);
    if (turn === latest && !signal.aborted) show(element, content);
  };
  (async () => {
    while (!signal.aborted) {
      if (!document.hidden || latest === 0) await element.refresh();
      await pause(milliseconds);
    }
  })();
  return element;
}
