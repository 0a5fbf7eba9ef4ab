// JSON whose numbers keep their digits. The browser's own rounds 64-bit integers, and refuses a tensor's NaN and Infinity.

const JSON_SCALAR = /"[^"\\]*(?:\\.[^"\\]*)*"|-?(?:\d[\d.eE+-]*|Infinity)|NaN/g;

/** A number that JavaScript would write differently. */
class Digits {
  constructor(text) { this.text = text; }
  toString() { return this.text; }
}

const exactNumber = (text) => (String(Number(text)) === text ? Number(text) : new Digits(text));
const isRecord = (value) => value != null && Object.getPrototypeOf(value) === Object.prototype;

/** Throws a SyntaxError. */
function parseJson(text) {
  // The browser checks the text as it was written, so that its message points at the right place.
  JSON.parse(text.replace(JSON_SCALAR, (token) => (/^(NaN|-?Infinity)$/.test(token) ? "0".padEnd(token.length) : token)));
  // Numbers then pass through it as strings, and a first letter says which is which: {"a": 1} is {"sa": "n1"}.
  const marked = text.replace(JSON_SCALAR, (token) => (token[0] === '"' ? `"s${token.slice(1)}` : `"n${token}"`));
  return JSON.parse(marked, (_, value) => {
    if (typeof value === "string") return value[0] === "s" ? value.slice(1) : exactNumber(value.slice(1));
    return isRecord(value) ? Object.fromEntries(Object.entries(value).map(([key, inner]) => [key.slice(1), inner])) : value;
  });
}

/** On one line. Fields that are undefined are left out, and a `File` is the string that `textOfFile` gives, unescaped. */
function writeJson(value, textOfFile) {
  const write = (inner) => writeJson(inner, textOfFile);
  if (value instanceof File) return `"${textOfFile(value)}"`;
  if (Array.isArray(value)) return `[${value.map(write).join(", ")}]`;
  if (!isRecord(value)) return typeof value === "string" ? JSON.stringify(value) : String(value);
  const given = Object.entries(value).filter(([, inner]) => inner !== undefined);
  return `{${given.map(([key, inner]) => `${write(key)}: ${write(inner)}`).join(", ")}}`;
}

/** Indented, except for what is short and for lists of numbers. */
function prettyJson(value, margin = "") {
  const [line, inside] = [writeJson(value), `${margin}  `];
  const block = (open, rows, close) => `${open}\n${inside}${rows.join(`,\n${inside}`)}\n${margin}${close}`;
  if (line.length <= 60) return line;
  if (isRecord(value)) return block("{", Object.entries(value).map(([key, one]) => `${writeJson(key)}: ${prettyJson(one, inside)}`), "}");
  return Array.isArray(value) && /["[]/.test(line.slice(1)) ? block("[", value.map((one) => prettyJson(one, inside)), "]") : line;
}
