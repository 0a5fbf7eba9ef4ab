// A card for each model.

const STAGES = { queue: "Queue", compute_input: "Input", compute_infer: "Model", compute_output: "Output" };
// Each state's tone, and the words for it.
const STATES = {
  READY: ["good", "ready"],
  ASLEEP: ["quiet", "asleep"],
  LOADING: ["warn", "loading"],
  DRAINING: ["warn", "draining"],
  ABSENT: ["warn", "not running"],
  TRIPPED: ["bad", "failing"],
  FAILED: ["bad", "failed"],
};
const MOST_DOTS = 24;

const toneOf = (state) => STATES[state]?.[0] ?? "bad";
const wordsFor = (state) => STATES[state]?.[1] ?? state.toLowerCase();
const isReady = (instance) => instance.state === "READY";
const troubledFirst = (instances) => instances.toSorted((a, b) => isReady(a) - isReady(b));
const isActive = (model) => Boolean(model.successes || model.queue?.depth || model.queue?.in_flight || inBackground(model));
const inBackground = ({ queue }) => (queue ? queue.background_depth + queue.background_in_flight : 0);
const isDormant = (model, { problems = [] }) => model.is_asleep && !isActive(model) && !problems.some((one) => one.models.includes(model.name));

/** Models with a problem in the order of the problems, then the busy ones, then the rest; and loaded before sleeping ones. */
function byUrgency({ models, problems = [] }) {
  const troubled = new Map([...new Set(problems.flatMap((problem) => problem.models))].map((name, rank) => [name, rank]));
  const rank = (model) => troubled.get(model.name) ?? troubled.size + 2 * !isActive(model) + Boolean(model.is_asleep && !model.queue?.depth);
  return models.toSorted((a, b) => rank(a) - rank(b));
}

function dots(instances) {
  const shown = troubledFirst(instances).slice(0, MOST_DOTS).map(({ state }) => h(`i.${toneOf(state)}`));
  return h("span.dots", shown, instances.length > MOST_DOTS && h("span", `+${number(instances.length - MOST_DOTS)}`));
}

function stateCounts(instances) {
  return [...Map.groupBy(troubledFirst(instances), (instance) => instance.state)].map(([state, { length }]) =>
    h(`span.${toneOf(state)}`, `${number(length)} ${wordsFor(state)}`),
  );
}

/** Adds up tables of bytes by pool. */
function sizesOf(tables) {
  const kinds = Map.groupBy(tables.flatMap(Object.entries), ([pool]) => (pool === "host" ? "" : " on GPUs"));
  return [...kinds].map(([where, sizes]) => bytes(sum(sizes.map(([, size]) => size))) + where).join(" and ");
}

function residencyView(model) {
  const [now, last] = [sizesOf(model.instances.map((one) => one.memory)), sizesOf([model.footprint])];
  return h(".instances.residency", (now || last) && h("span", now || `${last} when loaded`), churnView([model]));
}

/** What the squares and the columns show, in words. */
function detailsView({ instances, queue, batch_sizes }) {
  const wanted = queue?.wanted_instances > instances.filter(isReady).length && h("span.warn", `${queue.wanted_instances} wanted`);
  if (!instances.length) return h(".instances", h("span", "No instance"), wanted);
  const rows = instances.map(({ name, version, state, reason, kv_use, memory, is_pinned }) =>
    h("li", h("bdi", name || `Version ${version}`), " ", h(`span.${toneOf(state)}`, wordsFor(state)),
      Object.keys(memory).length && `, ${sizesOf([memory])}`, is_pinned && ", pinned",
      kv_use != null && `, KV cache ${percent(kv_use)}`, reason && `: ${reason}`),
  );
  const batches = Object.entries(batch_sizes).map(([size, count]) => `of ${size > 2 ? `${size / 2 + 1} to ` : ""}${size}: ${number(count)}`);
  return h("details",
    h("summary.instances", dots(instances), stateCounts(instances), wanted, h("span.opener", "Details")),
    h("ul", rows, batches.length && h("li", `Batches ${batches.join("; ")}`)));
}

function nameView({ name, versions, state }) {
  return h(".name", h("h3", h("bdi", name)), h("span", versions.map((version) => `v${version}`).join(" ")),
    state !== "READY" && h(`span.pill.${toneOf(state)}`, wordsFor(state)),
    keyed("try", control("button.try", { ariaLabel: `Try ${name}` }, "Try")));
}

function aboutModel(model) {
  const { instances, sequences } = model;
  const uses = instances.map((instance) => instance.kv_use).filter((use) => use != null);
  const kvUse = sum(uses) / uses.length;
  const waiting = sequences?.waiting ? `, ${number(sequences.waiting)} waiting` : "";
  return h(".about",
    nameView(model),
    detailsView(model),
    residencyView(model),
    sequences && meter("Sequences", `${sequences.active} of ${sequences.slots}${waiting}`, sequences.active / sequences.slots),
    uses.length && meter("KV cache", percent(kvUse), kvUse));
}

function stageTable(stages) {
  const rows = Object.entries({ ...STAGES, request: "In all" }).map(([stage, label]) =>
    h("tr", h("th", h(`i.key.${stage}`), label), ["p50", "p95", "p99"].map((p) => h("td", duration(stages[stage]?.[p])))),
  );
  return h("table.stages", h("thead", h("tr", ["Stage", "p50", "p95", "p99"].map((text) => h("th", text)))), h("tbody", rows));
}

function modelFigures(model, pastOf) {
  const { series, queue, stages } = model;
  const lines = { accent: series.successes, ...(model.failures ? { bad: series.failures } : {}) };
  return [
    figure("Answered", number(model.successes_per_second),
      [h("span", "a second"), model.failures && h("span.bad", `${number(model.failures)} failed`)], lineChart(lines, number)),
    figure("p99", duration(stages.request?.p99), null, lineChart({ compute_infer: series.p99 }, duration)),
    figure("Waiting", number(queue?.depth), [queue?.depth && h("span", `oldest ${duration(queue.oldest_age_seconds)}`),
      queue?.background_depth && h("span", `and ${number(queue.background_depth)} in the background`)],
      lineChart({ queue: pastOf(model, "depth") }, number)),
    model.max_batch_size
      ? figure("Batch size", number(model.mean_batch_size), h("span", `of ${model.max_batch_size}`),
        batchChart(model.batch_sizes, model.max_batch_size))
      : figure("Running", number(queue?.in_flight), null, lineChart({ accent: pastOf(model, "in_flight") }, number)),
    stageTable(stages),
  ];
}

function modelView(model, problems, pastOf) {
  const own = problems.filter((problem) => problem.models.includes(model.name));
  const remarks = own.map((problem) =>
    h(`.remark.${toneOfProblem(problem)}`, h("h4", problem.title), reasonView(problem.reason)),
  );
  const requests = model.failures ? h("p.bad", `${plural(model.failures, "request")} failed`) : h("p.quiet", "No requests");
  return keyed(model.name, h(isActive(model) ? "article.model.card" : "article.model.idle.card",
    aboutModel(model),
    isActive(model) ? modelFigures(model, pastOf) : requests,
    remarks.length && keyed("remarks", h(".remarks", remarks))));
}
