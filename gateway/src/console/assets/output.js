// A pane of text that grows, and one that follows what an attempt prints.

import { send, stream } from "./api.js";
import { h, pause } from "./dom.js";
import { bytesOf } from "./format.js";

const MAX_CHARACTERS = 500_000;
const MAX_PIECES = 5000;
const UNAVAILABLE = 14;
/** Colours and cursor movements, which mean nothing here. */
const ESCAPES = /\x1b\[[0-9;?]*[A-Za-z]/g;

/** Keeps only the end of a long text, and stays at the bottom unless the reader has scrolled up. */
export class Pane {
  #characters = 0;
  #scrolling = false;

  constructor(label) {
    this.element = h("pre.terminal", { role: "log", "aria-label": label, tabindex: 0 });
  }

  clear() {
    this.element.replaceChildren();
    this.element.classList.remove("cut");
    this.#characters = 0;
  }

  add(text, kind = "stdout") {
    const { element } = this;
    this.#stayAtBottom();
    element.append(h(`span.${kind}`, null, text.slice(-MAX_CHARACTERS)));
    this.#characters += Math.min(text.length, MAX_CHARACTERS);
    if (text.length > MAX_CHARACTERS) element.classList.add("cut");
    while (this.#characters > MAX_CHARACTERS || element.childNodes.length > MAX_PIECES) {
      this.#characters -= element.firstChild.textContent.length;
      element.firstChild.remove();
      element.classList.add("cut");
    }
  }

  /** Measures once a frame, since each measurement lays the text out. */
  #stayAtBottom() {
    const { element } = this;
    if (this.#scrolling) return;
    this.#scrolling = true;
    const atBottom = element.scrollHeight - element.scrollTop - element.clientHeight < 40;
    requestAnimationFrame(() => {
      if (atBottom) element.scrollTop = element.scrollHeight;
      this.#scrolling = false;
    });
  }
}

export class Output extends Pane {
  #source = null;
  #reading = new AbortController();

  constructor(signal) {
    super("Output");
    this.element.hidden = true;
    this.signal = signal;
  }

  /** Shows the attempt `{ path, attempt }`, the reply of the durable `{ call }`, or nothing. */
  follow(source) {
    if (JSON.stringify(source) === JSON.stringify(this.#source)) return;
    this.#reading.abort();
    [this.#source, this.#reading] = [source, new AbortController()];
    this.clear();
    this.element.hidden = !source;
    const signal = AbortSignal.any([this.signal, this.#reading.signal]);
    if (source?.call) this.#readReply(source.call, signal);
    else if (source) this.#read(source, signal);
  }

  async #readReply(id, signal) {
    try {
      const { call } = await (await send(`/tidegate/v1/calls/${encodeURIComponent(id)}`, { signal })).json();
      if (call.response === undefined) this.add("The gateway has no schema to read this reply with.", "remark");
      else this.add(JSON.stringify(call.response, null, 2));
    } catch (error) {
      if (!signal.aborted) this.add(error.message, "remark");
    }
  }

  async #read({ path, attempt }, signal) {
    // A character can be split between two chunks of its stream.
    const decoders = { stdout: new TextDecoder(), stderr: new TextDecoder() };
    let offset = 0;
    while (!signal.aborted) {
      try {
        for await (const message of stream(path, { attempt, offset, follow: true }, signal)) {
          if (signal.aborted) return;
          for (const chunk of message.chunks ?? []) {
            const kind = chunk.stream === "OUTPUT_STREAM_STDERR" ? "stderr" : "stdout";
            this.add(decoders[kind].decode(bytesOf(chunk.data), { stream: true }).replace(ESCAPES, ""), kind);
          }
          if (message.truncated) this.add("\nThe executor kept no more of this output.\n", "remark");
          offset = message.nextOffset ?? offset;
        }
        return;
      } catch (error) {
        const lasting = error.code !== undefined && error.code !== UNAVAILABLE;
        if (lasting && !signal.aborted) return this.add(`${error.message}\n`, "remark");
        await pause(1000);
      }
    }
  }
}
