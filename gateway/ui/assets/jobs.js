// The jobs and batches that have not ended, each with a button that cancels it.

const FIRST_COUNTS = 10;

const whose = (model, tenant, isFleet) => h(".which", h("b", h("bdi", model ?? "Any model")), isFleet && tenant && h("bdi", tenant));

function ago(seconds) {
  const [scale, unit] = seconds < 120 ? [1, "s"] : seconds < 7200 ? [60, "min"] : [3600, "h"];
  return `${Math.max(0, Math.round(seconds / scale))} ${unit} ago`;
}

function workView(kind, { id, model, tenant, status }, isFleet, progress) {
  const button = control("button.cancel", { ariaLabel: `Cancel ${id}`, disabled: ["cancelling", "finalizing"].includes(status) }, "Cancel");
  const row = keyed(id, h("li", whose(model, tenant, isFleet), h("bdi.id", id), h(".spent", progress), button));
  Object.assign(row.dataset, { kind, tenant });
  return row;
}

function jobsView(jobs, now, isFleet) {
  if (!jobs) return h("p.empty", "The jobs cannot be read");
  const { counts, oldest, batches } = jobs;
  const states = (rows) => `${number(sum(rows.map((one) => one.waiting)))} waiting, ${number(sum(rows.map((one) => one.running)))} running`;
  const rest = counts.slice(FIRST_COUNTS);
  const totals = counts.slice(0, FIRST_COUNTS).map((one) => h("li", whose(one.model, one.tenant, isFleet), h("span.quiet", states([one]))));
  const ofBatches = batches.map((batch) => {
    const { status, total, completed, failed, created_at } = batch;
    return workView("v1/batches", batch, isFleet, [
      h(".track.accent", sized("width", (completed + failed) / total, h("i"))),
      h(".times", h("span", status.replace("_", " ")), total && h("span", `${number(completed + failed)} of ${plural(total, "line")}`),
        failed && h("span.bad", `${number(failed)} failed`), h("span", `made ${ago(now - created_at)}`))]);
  });
  const ofJobs = oldest.map((job) => workView("v2/jobs", job, isFleet,
    h(".times", h("span", job.status), job.started_at && h("span", `started ${ago(now - job.started_at)}`), h("span", `made ${ago(now - job.created_at)}`))));
  return [
    keyed("counts", h("ul.counts", totals, rest.length && h("li", h(".which", h("b", `${number(rest.length)} more`)), h("span.quiet", states(rest))))),
    keyed("open", h("ol", ofBatches, ofJobs)),
  ];
}

part("jobs").addEventListener("click", async ({ target }) => {
  if (!target.matches(".cancel")) return;
  const { key: id, kind, tenant } = target.closest("li").dataset;
  // Rows move, and a cancel cannot be taken back.
  if (!confirm(`Cancel ${id}?`)) return;
  let outcome;
  try {
    const response = await fetch(`${GATEWAY}${kind}/${encodeURIComponent(id)}/cancel?${new URLSearchParams({ tenant })}`, { method: "POST" });
    outcome = response.ok ? h("span", `${id}: ${(await response.json()).status}`) : h("span.bad", messageIn(await response.text()));
  } catch {
    outcome = h("span.bad", `The gateway does not answer, so ${id} may not be cancelled.`);
  }
  patch(part("cancelled"), [outcome]);
});
