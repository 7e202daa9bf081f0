// Numbers, times and names, as people read them.

export const CODES = [
  "OK", "CANCELLED", "UNKNOWN", "INVALID_ARGUMENT", "DEADLINE_EXCEEDED", "NOT_FOUND", "ALREADY_EXISTS",
  "PERMISSION_DENIED", "RESOURCE_EXHAUSTED", "FAILED_PRECONDITION", "ABORTED", "OUT_OF_RANGE", "UNIMPLEMENTED",
  "INTERNAL", "UNAVAILABLE", "DATA_LOSS", "UNAUTHENTICATED",
];
const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export const codeName = (code = 0) => CODES[code] ?? "UNKNOWN";

/** ProtoJSON leaves out a zero, and writes a 64-bit number as a string. */
export const count = (value = 0) => BigInt(value).toLocaleString("en");

export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export const compact = (value) => (value == null ? "–" : COMPACT.format(value));

export const percent = (share) => (share == null ? "–" : `${compact(Math.round(share * 1e4) / 100)}%`);

/** ProtoJSON writes a duration as "1.5s". */
export const seconds = (text) => (text == null ? null : parseFloat(text));

export function duration(seconds) {
  if (seconds == null) return "–";
  if (seconds === 0) return "0";
  if (seconds < 0.001) return `${compact(seconds * 1e6)} µs`;
  if (seconds < 1) return `${compact(seconds * 1e3)} ms`;
  if (seconds < 60) return `${compact(seconds)} s`;
  if (seconds < 3600) return `${Math.floor(seconds / 60)} min ${Math.floor(seconds % 60)} s`;
  return `${Math.floor(seconds / 3600)} h ${Math.floor((seconds % 3600) / 60)} min`;
}

export function size(bytes = 0) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, Number(bytes))) / 10));
  return `${Number((Number(bytes) / 1024 ** power).toFixed(1))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** The time from `start` to `end`, or to now. */
export function elapsed(start, end) {
  return start ? duration(Math.max(0, (end ? Date.parse(end) : Date.now()) - Date.parse(start)) / 1000) : "–";
}

/** In the browser's time zone, which it names. */
export function moment(timestamp) {
  if (!timestamp) return "–";
  const date = new Date(timestamp);
  const today = date.toDateString() === new Date().toDateString();
  return date.toLocaleString(undefined, { dateStyle: today ? undefined : "medium", timeStyle: "long" });
}

/** "TASK_STATE_TIMED_OUT" becomes "timed out". */
export function words(value = "unknown") {
  return value.replace(/^([A-Z]+_(STATE|ROLE|KIND|SOURCE|OUTCOME)|INTERRUPTION|OVERLAP)_/, "").replaceAll("_", " ").toLowerCase();
}

/** How an attempt ended. */
export function result(outcome) {
  if (!outcome) return "";
  const { exitCode, signal, reply, interruption, message } = outcome;
  const ends = [
    exitCode != null && `exit code ${exitCode}`,
    signal != null && `signal ${signal}`,
    reply && codeName(reply.code),
    reply?.message,
    interruption && words(interruption),
    message,
  ];
  return ends.filter(Boolean).join(": ");
}

export const bytesOf = (base64 = "") => Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));

export const textOf = (base64) => new TextDecoder().decode(bytesOf(base64));

/** As a shell would take it. */
export function commandLine(argv) {
  return argv.map((word) => (/^[\w@%+=:,./{}-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`)).join(" ");
}
