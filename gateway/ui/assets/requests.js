// The slowest requests.

const stageTimes = (stages) => Object.entries(stages).map(([stage, own]) => h("span", h(`i.key.${stage}`), `${STAGES[stage]} ${duration(own)}`));

function slowestView(requests, now) {
  if (!requests.length) return h("p.empty", "No requests");
  const rows = requests.map(({ seconds, stages, model, id, error, instance, batch_size, ended_at }) => {
    const ago = `${Math.max(0, Math.round(now - ended_at))} s ago`;
    return h("li",
      h("b.took", duration(seconds)),
      h(".which", h("bdi", model), error && h("span.bad", error), id && h("bdi.id", id)),
      h(".spent", stageBar(stages, requests[0].seconds), h(".times", stageTimes(stages))),
      h(".where", h("bdi", instance), h("span", batch_size ? `batch of ${batch_size}, ${ago}` : ago)));
  });
  return h("ol", rows);
}
