// The top of the page: what is wrong, and the whole fleet's figures.

const FIRST_PROBLEMS = 5;
const FIRST_NAMES = 3;
const FIRST_LETTERS = 240;

const toneOfProblem = ({ severity }) => (severity === "error" ? "bad" : "warn");
const addUp = (lists) => (lists[0] ?? []).map((_, at) => lists.reduce((s, l) => (l[at] == null ? s : s + l[at]), null));

function rolesView({ namespace, roles }) {
  const counts = Object.entries(roles).map(([role, count]) => h(count ? "span" : "span.bad", plural(count, role)));
  return namespace === "inferfleet" ? counts : [h("b", namespace), ...counts];
}

/** A long one opens, so that one traceback cannot push the other problems off the screen. */
function reasonView(reason) {
  const start = reason.slice(0, FIRST_LETTERS).split("\n").slice(0, 2).join("\n");
  if (start === reason) return h("p.reason", reason);
  return h("details.reason", h("summary", h("span.start", `${start}… `), h("span.opener", "Whole reason")), h("p", reason));
}

function problemView(problem) {
  const { title, models, reason, failures } = problem;
  const names = models.slice(0, FIRST_NAMES).flatMap((name, index) => [index && ", ", h("bdi", name)]);
  const more = models.length > FIRST_NAMES && ` and ${number(models.length - FIRST_NAMES)} more`;
  return keyed(`${models[0]} ${title}`, h(`article.problem.${toneOfProblem(problem)}`,
    h("h3", title, h("span.tag", models.length ? [...names, more] : "The whole fleet")),
    reasonView(reason),
    failures && h("p.count", `${plural(failures, "request")} failed in the last minute`)));
}

function problemsView({ problems, findings }) {
  if (!problems.length && !findings.length) {
    return h("p.verdict.good", "Nothing is failing, and the doctor finds nothing that slows requests down.");
  }
  const [first, rest] = [problems.slice(0, FIRST_PROBLEMS), problems.slice(FIRST_PROBLEMS)];
  // The rest follow it instead of lying inside, so that a problem keeps its element when it moves past.
  const more = h("details", h("summary", h("span.opener", plural(rest.length, "more problem"))));
  return [...first.map(problemView), rest.length && more, ...rest.map(problemView)];
}

function findingsView({ findings }) {
  return findings.map(({ cause, model, evidence, remedy }) =>
    h("article.finding.warn",
      h("h3", cause.replaceAll("_", " ").replace(/\b(cpu|gpu|gc|nats)\b/, (word) => word.toUpperCase()).replace("redis", "Redis"),
        h("bdi.tag", model ?? "The whole fleet")),
      h("p", evidence),
      h("p", h("b", "Try: "), remedy.split("`").map((text, index) => (index % 2 ? h("code", text) : text)))),
  );
}

function workersView(workers) {
  return workers.flatMap(({ name, loaded, memory }) => Object.entries(memory).map(([pool, { used, budget }]) =>
    meter([h("bdi", name), pool === "host" ? `, ${plural(loaded, "model")} loaded` : `, ${pool}`], `${bytes(used)} of ${bytes(budget)}`, used / budget)));
}

/** Nothing where no model was loaded for a request, or evicted. */
function churnView(models) {
  const [starts, evictions] = ["cold_starts", "evictions"].map((figure) => sum(models.map((model) => model[figure])));
  return (starts || evictions) && h("span.churn", `${plural(starts, "cold start")} and ${plural(evictions, "eviction")} in the last minute`);
}

/** `pastOf(model, signal)` gives one of its queue's signals for each second. */
function totalsView(models, pastOf) {
  const total = (read) => sum(models.map((model) => read(model) ?? 0));
  const chart = (colour, read) => lineChart({ [colour]: addUp(models.map(read)) }, number);
  const [answered, failed] = [total((m) => m.successes), total((m) => m.failures)];
  const instances = models.flatMap((model) => model.instances).filter((one) => one.state !== "ASLEEP");
  const asleep = total((m) => +m.is_asleep);
  const tiles = [
    figure("Answered", number(total((m) => m.successes_per_second)), h("span", "a second"),
      chart("accent", (m) => m.series.successes)),
    figure("Failed", number(total((m) => m.failures_per_second)),
      h("span", failed ? `a second, ${number((100 * failed) / (answered + failed))}% in the minute` : "a second"),
      chart(failed ? "bad" : "quiet", (m) => m.series.failures)),
    figure("Waiting", number(total((m) => m.queue?.depth)), h("span", `and ${number(total((m) => m.queue?.in_flight))} running`),
      chart("queue", (m) => pastOf(m, "depth"))),
    figure("Instances", number(instances.filter(isReady).length),
      [h("span", "ready"), ...stateCounts(instances.filter((one) => !isReady(one)))],
      h(".chart", h(".plot.squares", dots(instances)),
        h(".axis", `${number(models.filter(isReady).length)} of ${plural(models.length, "model")} serving${asleep ? `, ${number(asleep)} asleep` : ""}`))),
  ];
  return tiles.map((tile) => h(".card", tile));
}
