// Calls the gateway's public JSON API.

const TOKEN_KEY = "tidegate-token";
const UNIMPLEMENTED = 12;
/** Fields that are maps, whose keys are users' text. */
const MAPS = new Set(["backends", "env", "failed_calls", "failedCalls", "labels", "resources"]);
/** Fields that hold a back end's own messages. */
const MESSAGES = new Set(["request", "response"]);

/** Sends "refused" when the token is missing or no longer accepted. */
export const session = new EventTarget();

export const token = () => sessionStorage.getItem(TOKEN_KEY);
export const keepToken = (value) => sessionStorage.setItem(TOKEN_KEY, value);
export const forgetToken = () => sessionStorage.removeItem(TOKEN_KEY);
export const credentials = () => (token() ? { authorization: `Bearer ${token()}` } : {});

export class ApiError extends Error {
  constructor({ code, message }) {
    super(message);
    this.code = code;
    /** This gateway does not serve that API at all. */
    this.absent = code === UNIMPLEMENTED;
  }
}

/** The google.rpc.Status of a response that failed, or its text if something else answered. */
export async function statusOf(response) {
  const text = await response.text();
  try {
    return { code: 2, ...JSON.parse(text) };
  } catch {
    return { code: 2, message: text.trim() || `HTTP ${response.status}` };
  }
}

export async function send(path, options) {
  const response = await fetch(path, { ...options, headers: { ...credentials(), ...options?.headers } }).catch(() => {
    throw new ApiError({ code: 14, message: "The gateway cannot be reached." });
  });
  if (response.ok) return response;
  const error = new ApiError(await statusOf(response));
  // The path of a service that the gateway does not route is unknown to it, as a missing job is.
  error.absent ||= response.status === 404 && response.headers.get("tidegate-error") === "PATH_UNKNOWN";
  if (response.status === 401) session.dispatchEvent(new CustomEvent("refused", { detail: error }));
  throw error;
}

/** A gateway may be set to write fields as their protos name them. */
function camelCase(value) {
  if (Array.isArray(value)) return value.map(camelCase);
  if (value === null || typeof value !== "object") return value;
  const renamed = Object.entries(value).map(([name, field]) => [
    name.replace(/_(.)/g, (_, letter) => letter.toUpperCase()),
    MESSAGES.has(name) || (MAPS.has(name) && !Array.isArray(field)) ? field : camelCase(field),
  ]);
  return Object.fromEntries(renamed);
}

function url(path, query = {}) {
  const given = Object.entries(query).flatMap(([name, values]) => [values].flat().filter(Boolean).map((value) => [name, value]));
  return `/tidegate/v1/${path}?${new URLSearchParams(given)}`;
}

export const get = async (path, query) => camelCase(await (await send(url(path, query))).json());

export async function post(path, request, query) {
  const options = { method: "POST", headers: { "content-type": "application/json" }, body: JSON.stringify(request) };
  return camelCase(await (await send(url(path, query), options)).json());
}

export const remove = (path) => send(url(path), { method: "DELETE" });

/** The lines of a response, as they arrive. */
export async function* lines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const found = part.value.split("\n");
    found[0] = rest + found[0];
    rest = found.pop();
    yield* found;
  }
  if (rest) yield rest;
}

/** The messages of a method that streams. */
export async function* stream(path, query, signal) {
  for await (const line of lines(await send(url(path, query), { signal }))) {
    const message = JSON.parse(line);
    if (message.error) throw new ApiError(message.error);
    yield camelCase(message);
  }
}
