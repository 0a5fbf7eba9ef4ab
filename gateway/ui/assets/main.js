// Asks the gateway every two seconds while the page can be seen. Figures that are not current turn grey, and it says why.

const PAUSE_MS = 2000;
const FRESH_MS = 7000;
const PATIENCE_MS = 8000;
const MODELS_AT_A_TIME = 50;
const EMPTY_QUEUE = { depth: 0, in_flight: 0 };

const fill = (id, children) => patch(part(id), [children].flat().filter(Boolean));

// The newest summary, and the one on the page. They differ while text is selected.
let latest = null;
let shown = null;
// Why no newer one has come, if none has: a label, a sentence and a tone.
let outage = null;
let expiry = null;
// How many cards were asked for, if any.
let mostModels = null;
// Each is a moment, and the queues by model. The fleet keeps no history of them.
let samples = [];

function draw() {
  const moments = Array.from({ length: shown.seconds }, (_, second) => shown.at - (shown.seconds - 1 - second));
  const past = moments.map((at) => samples.findLast((one) => one.at <= at && one.at > at - PATIENCE_MS / 1000));
  const pastOf = (model, signal) => past.map((sample) => sample?.queues.get(model.name)?.[signal] ?? null);
  const wanted = part("filter").value.trim().toLowerCase();
  const isWanted = (name) => name.toLowerCase().includes(wanted);
  const models = byUrgency(shown).filter((model) => isWanted(model.name));
  // A card that someone is reading stays, however far down it moves.
  const inUse = [...part("models").querySelectorAll(".model:is(:focus-within, :has([open]))")].map((card) => card.dataset.key);
  // Among many models, those that only sleep are summed up.
  const awake = models.length > MODELS_AT_A_TIME ? models.findLastIndex((model) => !isDormant(model, shown)) + 1 : Infinity;
  const most = mostModels ?? Math.min(MODELS_AT_A_TIME, wanted ? Infinity : awake);
  const listed = models.filter((model, index) => index < most || inUse.includes(model.name));
  const none = h("p.empty.card", shown.models.length ? "No model has such a name" : "No model is loaded");
  // A key that may not manage gets its tenant's view, which has none of the fleet's figures.
  const isFleet = !("tenant" in shown);
  const cardOf = isFleet ? (model) => modelView(model, shown.problems, pastOf) : tenantModelView;
  fill("roles", isFleet ? rolesView(shown) : h("span", "Tenant ", h("b", h("bdi", shown.tenant))));
  fill("problems", isFleet && problemsView(shown));
  fill("findings", isFleet && findingsView(shown));
  fill("totals", isFleet && totalsView(shown.models, pastOf));
  fill("workers", isFleet && workersView(shown.workers));
  fill("churn", isFleet && churnView(shown.models));
  part("memory").hidden = !part("workers").children.length;
  const jobs = shown.jobs && Object.fromEntries(Object.entries(shown.jobs).map(([kind, all]) => [kind, all.filter((one) => isWanted(one.model ?? ""))]));
  fill("jobs", jobsView(jobs, shown.at, isFleet));
  part("work").hidden = Boolean(jobs) && !(jobs.counts.length || jobs.batches.length || part("cancelled").textContent);
  fill("models", models.length ? listed.map(cardOf) : none);
  const asleep = sum(models.map((model) => +Boolean(model.is_asleep))) - sum(listed.map((model) => +Boolean(model.is_asleep)));
  fill("asleep", asleep && h("span", `${plural(asleep, listed.length ? "other model" : "model")} asleep, and loaded when called`));
  fill("usage", usageView(shown.usage?.filter((entry) => isWanted(entry.model)), isFleet && shown.usage?.some((entry) => entry.tenant)));
  part("period").hidden = !isFleet;
  fill("more", h("span", `Show more (${number(models.length - listed.length)} left)`));
  fill("slowest", slowestView(shown.slowest.filter((request) => isWanted(request.model)), shown.at));
  part("rest").hidden = listed.length === models.length;
  document.querySelector("main").hidden = false;
}

/** Draws the newest summary, unless that would change what someone is copying, and says how current the page is. */
function show() {
  const isSelecting = getSelection().type === "Range" && document.activeElement !== part("filter") && !playground.open;
  if (shown !== latest && !(shown && isSelecting)) {
    shown = latest;
    draw();
  }
  if (!outage && !shown) return;
  const [label, why, tone] = outage ?? (shown === latest ? ["Live", "", "good"] : ["Paused", "Paused while text is selected.", "quiet"]);
  const since = why && shown ? ` The figures are from ${shown.heardAt.toLocaleTimeString()}.` : "";
  fill("link", new Text(label));
  fill("notice", new Text(why + since));
  part("link").className = `pill ${tone}`;
  part("notice").className = tone === "bad" ? "" : "floating";
  part("notice").hidden = !why;
  document.body.classList.toggle("stale", Boolean(why));
  const headline = outage ? label : latest.problems?.length && plural(latest.problems.length, "problem");
  document.title = headline ? `${headline} · inferfleet` : "inferfleet";
}

function showOutage(label, why, tone = "bad") {
  clearTimeout(expiry);
  outage = [label, why, tone];
  show();
}

function accept(summary) {
  // Only what is charted, since a minute of these is kept for thousands of models.
  const queues = new Map(summary.models.map(({ name, queue }) => [name, queue && (queue.depth || queue.in_flight ? queue : EMPTY_QUEUE)]));
  samples = [...samples.slice(-summary.seconds), { at: summary.at, queues }];
  [latest, outage] = [{ ...summary, heardAt: new Date() }, null];
  clearTimeout(expiry);
  // For a gateway that is slow to answer, and a tab that comes back into view.
  expiry = setTimeout(showOutage, FRESH_MS, "Out of date", "Waiting for newer figures.", "quiet");
  show();
}

/** False where asking again would only make the browser ask for a key again. */
async function refresh() {
  let response, body;
  try {
    response = await fetch(`${GATEWAY}v2/fleet/status`, { cache: "no-store", signal: AbortSignal.timeout(PATIENCE_MS) });
    body = await response.json();
  } catch {
    showOutage("Gateway away", "The gateway does not answer. This page keeps trying.");
    return true;
  }
  if (response.status === 401 || response.status === 403) {
    showOutage("Key refused", "The gateway refuses the key. Reload the page to give another.");
    return false;
  }
  if (response.ok) accept(body);
  else showOutage("Fleet away", `The gateway cannot see the fleet: ${body.error}. This page keeps trying.`);
  return true;
}

function showMore(count) {
  const before = part("models").children.length;
  mostModels = before + count;
  draw();
  // The keyboard goes on from the first new card, and not from below the last.
  part("models").querySelector(`.model:nth-child(n + ${before + 1}) summary`)?.focus();
}

part("more").addEventListener("click", () => showMore(MODELS_AT_A_TIME));
part("all").addEventListener("click", () => showMore(Infinity));
part("filter").addEventListener("input", draw);
document.addEventListener("selectionchange", show);
while (await refresh()) {
  await new Promise((resolve) => setTimeout(resolve, PAUSE_MS));
  if (document.hidden) await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
}
