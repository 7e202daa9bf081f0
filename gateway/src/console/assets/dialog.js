// A question that must be answered before anything else is done.

import { h } from "./dom.js";

/** Opens a dialog. Its `signal` aborts when it closes, as it does when the view is left. */
export function openDialog(viewSignal, title, ...content) {
  const element = h("dialog.card", { "aria-label": title }, h("h2", null, title), content);
  const open = new AbortController();
  const close = () => (open.abort(), element.close(), element.remove());
  element.onclose = close;
  viewSignal.addEventListener("abort", close, { signal: open.signal });
  document.body.append(element);
  element.showModal();
  return { element, close, signal: open.signal };
}
