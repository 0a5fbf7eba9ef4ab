// The dialog in which a model is tried. It lies outside what is redrawn, so what is typed there stays.

const LONGEST_ANSWER = 20_000;

const playground = part("playground");
// The open model's form, and whether its gateway asks for keys.
let trial = null;
// Aborts what the dialog is waiting for: a model's configuration, or an answer.
let pending = new AbortController();

function abortPending() {
  pending.abort();
  pending = new AbortController();
  return pending.signal;
}

function say(id, text) {
  part(id).textContent = text;
  part(id).hidden = !text;
}

function showStatus(text, tone) {
  say("call-status", text);
  part("call-status").className = `pill ${tone}`;
}

function showRunning(isRunning) {
  if (!isRunning && document.activeElement === part("stop")) part("send").focus();
  part("stop").hidden = !isRunning;
}

async function openPlayground(model) {
  const signal = abortPending();
  say("tried", model), say("call-error", ""), showStatus("Loading", "quiet"), showRunning(false);
  part("call").hidden = part("outcome").hidden = true;
  playground.showModal();
  try {
    const [config, listed, needsKey] = await Promise.all([
      getJson(modelPath(model, "config"), signal), getJson("v1/models", signal), asksForKeys(signal),
    ]);
    trial = { ...formOf(model, config, listed.data.find((entry) => entry.id === model)), needsKey };
    part("fields").replaceChildren(...trial.fields.map((one) => one.element));
    part("call").hidden = false;
    part("call").elements[0].focus();
  } catch (error) {
    if (signal.aborted) return;
    say("call-error", `The form cannot be made: ${error.message}`);
  }
  showStatus("", "quiet");
}

/** `others` maps a label to seconds that the browser measured. */
function timingView(stages, others) {
  const measured = Object.entries(others).map(([label, own]) => own != null && h("span", `${label} ${duration(own)}`));
  const hasStages = Object.keys(stages).length > 0;
  // Headers leave with a stream's first event.
  const note = hasStages && others["First event"] != null && h("span", "The stages end at the first event.");
  return h(".spent", hasStages && stageBar(stages, others["Round trip"]), h(".times", stageTimes(stages), measured, note));
}

/** Adds a piece while there is room. `length` is that of the pieces before it. */
function showPiece(piece, length) {
  const answer = part("answer");
  const isAtEnd = answer.scrollTop + answer.clientHeight >= answer.scrollHeight - 2;
  if (length < LONGEST_ANSWER) answer.append(piece.slice(0, LONGEST_ANSWER - length));
  answer.hidden = false;
  if (length && isAtEnd) answer.scrollTop = answer.scrollHeight;
  const total = length + piece.length;
  if (total > LONGEST_ANSWER) say("cut", `Cut to the first ${number(LONGEST_ANSWER)} of ${number(total)} characters. The command gives them all.`);
}

async function send(call) {
  const signal = abortPending();
  let [started, response, firstEvent, length] = [performance.now(), null, null, 0];
  const elapsed = () => (performance.now() - started) / 1000;
  for (const id of ["answer", "cut", "call-error", "timing"]) say(id, "");
  say("curl", curlOf(call, trial.needsKey)), say("copy", "Copy"), showStatus("Waiting", "quiet"), showRunning(true);
  part("outcome").hidden = false;
  try {
    const request = await requestOf(call);
    started = performance.now();
    response = await fetch(GATEWAY + call.path, { ...request, signal });
    if (isEventStream(response)) showStatus("Streaming", "quiet");
    for await (const piece of piecesOf(response, call)) {
      signal.throwIfAborted();
      if (isEventStream(response)) firstEvent ??= elapsed();
      showPiece(piece, length);
      if (!length) part("answer").scrollIntoView({ block: "nearest" });
      length += piece.length;
    }
    showStatus(`${response.status} ${response.statusText}`, "good");
  } catch (error) {
    // The dialog has gone on to another call or model.
    if (signal !== pending.signal) return;
    if (signal.aborted) showStatus("Stopped", "warn");
    else {
      showStatus(!response ? "No answer" : response.ok ? "Broke off" : `${response.status} ${response.statusText}`, "bad");
      say("call-error", error.message.slice(0, LONGEST_ANSWER));
      part("call-error").scrollIntoView({ block: "nearest" });
    }
  }
  showRunning(false);
  part("timing").replaceChildren(timingView(response ? stagesOf(response) : {}, { "First event": firstEvent, "Round trip": elapsed() }));
  part("timing").hidden = false;
}

async function copyCurl() {
  try {
    await navigator.clipboard.writeText(part("curl").textContent);
    say("copy", "Copied");
  } catch {
    // Over plain HTTP, only localhost has that clipboard.
    getSelection().selectAllChildren(part("curl"));
    say("copy", document.execCommand("copy") ? "Copied" : "Selected");
  }
}

// Cards are patched, so a listener on a button could outlive its model.
part("models").addEventListener("click", ({ target }) => target.matches(".try") && openPlayground(target.closest(".model").dataset.key));
part("call").addEventListener("submit", (event) => {
  event.preventDefault();
  try {
    send(trial.call());
  } catch (error) {
    abortPending(), showRunning(false), showStatus("Not sent", "bad"), say("call-error", error.message);
    part("outcome").hidden = true;
  }
});
part("call").addEventListener("keydown", ({ key, ctrlKey, metaKey }) => key === "Enter" && (ctrlKey || metaKey) && part("call").requestSubmit());
part("stop").addEventListener("click", () => pending.abort());
part("copy").addEventListener("click", copyCurl);
part("close").addEventListener("click", () => playground.close());
// The event comes late, and by then another model may be open.
playground.addEventListener("close", () => playground.open || abortPending());
