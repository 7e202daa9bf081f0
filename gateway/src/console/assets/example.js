// Reads a message's schema in the OpenAPI document.

const MAX_DEPTH = 1;

const nameOf = (schema) => schema.$ref?.split("/").pop();
const resolve = (api, schema) => (schema.$ref ? api.components.schemas[nameOf(schema)] : schema);

function typeOf(schema) {
  if (schema.type === "array") return `list of ${typeOf(schema.items)}`;
  if (schema.additionalProperties) return `map to ${typeOf(schema.additionalProperties)}`;
  if (schema.contentEncoding) return "base64";
  return nameOf(schema) ?? schema.format ?? (schema.pattern ? "duration" : (schema.type ?? "any"));
}

/** The fields of a message, and those of the messages in it, each with its path, type and comment. */
export function fields(api, schema, prefix = "", depth = 0) {
  return Object.entries(resolve(api, schema).properties ?? {}).flatMap(([name, field]) => {
    const inner = field.items ?? field;
    const values = resolve(api, inner).enum?.join(", ");
    const own = { path: prefix + name, type: typeOf(field), text: [field.description, values].filter(Boolean).join(" ") };
    return [own, ...(depth < MAX_DEPTH ? fields(api, inner, `${own.path}.`, depth + 1) : [])];
  });
}

/** A request to start from. It has only text and numbers, so that it sets no message and no time by accident. */
export function example(api, schema) {
  const blank = ({ type, format, pattern }) => {
    if (format?.endsWith("int64") && type === "string") return "0";
    if (type === "string" && !pattern && format !== "date-time") return "";
    return { integer: 0, number: 0, boolean: false, array: [] }[type];
  };
  const properties = Object.entries(resolve(api, schema).properties ?? {});
  return Object.fromEntries(properties.map(([name, field]) => [name, blank(field)]));
}
