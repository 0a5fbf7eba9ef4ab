// Sends the playground's calls and reads their answers. The browser adds the key, which no script here ever sees.

// Beside the page, so that a proxy may serve both under a prefix.
const GATEWAY = location.origin + location.pathname.replace(/ui\/?$/, "");

/** The message in an error of any of the gateway's APIs, or else the text as it came. */
function messageIn(text) {
  try {
    const { error, message } = JSON.parse(text);
    return [error?.message, error, message].find((one) => typeof one === "string") ?? text;
  } catch {
    return text;
  }
}

async function getJson(path, signal) {
  const response = await fetch(GATEWAY + path, { cache: "no-store", signal });
  if (!response.ok) throw new Error(messageIn(await response.text()) || `The gateway answers ${response.status}.`);
  return response.json();
}

/** Asks without the key. The browser does not prompt for one when it is told to omit it. */
async function asksForKeys(signal) {
  return (await fetch(`${GATEWAY}v2`, { cache: "no-store", credentials: "omit", signal })).status === 401;
}

function base64Of(file) {
  return new Promise((done, fail) => {
    const reader = new FileReader();
    reader.onload = () => done(reader.result.match(/;base64,(.*)/)?.[1] ?? "");
    reader.onerror = () => fail(reader.error);
    reader.readAsDataURL(file);
  });
}

/** The options of `fetch` for a call. */
async function requestOf({ json, multipart }) {
  if (multipart) {
    const body = new FormData();
    for (const [name, value] of Object.entries(multipart)) if (value !== undefined) body.append(name, value);
    return { method: "POST", body };
  }
  const texts = new Map();
  writeJson(json, (file) => texts.set(file, ""));
  for (const file of texts.keys()) texts.set(file, await base64Of(file));
  return { method: "POST", headers: { "Content-Type": "application/json" }, body: writeJson(json, (file) => texts.get(file)) };
}

/** The gateway ends each line with \n, and gives an event one line of data. */
async function* eventsIn(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read; !(read = await reader.read()).done; ) {
    const events = (rest + read.value).split("\n\n");
    rest = events.pop();
    for (const lines of events.map((event) => event.split("\n"))) {
      const valueOf = (name) => lines.find((line) => line.startsWith(`${name}: `))?.slice(name.length + 2);
      if (valueOf("data") !== undefined) yield { type: valueOf("event"), data: valueOf("data") };
    }
  }
}

const isEventStream = (response) => response.headers.get("content-type")?.startsWith("text/event-stream");

/** The answer as text, piece by piece. Throws the gateway's message for an error, which may follow some pieces. */
async function* piecesOf(response, { textOf, isError }) {
  if (!isEventStream(response)) {
    const text = await response.text();
    if (!response.ok) throw new Error(messageIn(text));
    if (!response.headers.get("content-type")?.includes("json")) return yield text;
    const value = parseJson(text);
    return yield textOf ? textOf(value) : typeof value === "string" ? value : prettyJson(value);
  }
  for await (const { type, data } of eventsIn(response)) {
    if (data === "[DONE]") continue;
    const value = parseJson(data);
    if (type === "error" || isError?.(value)) throw new Error(messageIn(data));
    yield textOf ? textOf(value) : `${writeJson(value)}\n`;
  }
}

/** The seconds in each stage that the answer's Server-Timing gives. */
function stagesOf(response) {
  const given = [...(response.headers.get("server-timing") ?? "").matchAll(/(\w+);dur=([\d.e+-]+)/g)];
  return Object.fromEntries(given.filter(([, stage]) => Object.hasOwn(STAGES, stage)).map(([, stage, ms]) => [stage, ms / 1000]));
}
