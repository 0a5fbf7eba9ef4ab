// What tenants have used today, and the models as a key that may not manage sees them.

function usageView(entries, hasTenants) {
  if (!entries?.length) return h("p.empty", entries ? "No requests" : "The usage cannot be read");
  const all = sum(entries.map((entry) => entry.model_seconds));
  const count = (value) => (value ? number(value) : "–");
  const rows = entries.map(({ tenant, model, requests, failures, model_seconds, prompt_tokens, completion_tokens }) =>
    keyed(JSON.stringify([tenant, model]), h("li",
      h(".which", hasTenants && h("b", h("bdi", tenant || "No tenant")), h("bdi", model)),
      h(".spent", h(".track.compute_infer", sized("width", model_seconds / all, h("i"))),
        h(".times", `${duration(model_seconds)} of model time`)),
      h(".where", h("span", plural(requests, "request")), failures && h("span.bad", `${number(failures)} failed`)),
      h(".where", (prompt_tokens || completion_tokens) &&
        [h("span", `${count(prompt_tokens)} tokens in`), h("span", `${count(completion_tokens)} out`)]))),
  );
  return h("ol", rows);
}

const tenantModelView = (model) => keyed(model.name, h("article.model.idle.card", h(".about", nameView(model))));
