// Picks the form and the route that a model's callers would use.
//
// A form is its `fields` and a function `call`, which reads them. A call has a `path`, and `json` or `multipart`. It may
// have `streams`, `textOf` to say how a piece of its answer is shown, and `isError` to tell which events are errors.

const modelPath = (name, verb) => `v2/models/${encodeURIComponent(name)}/${verb}`;
const isDecoupled = (config) => Boolean(config.model_transaction_policy?.decoupled);
const stringsIn = (tensors) => tensors.filter((one) => one.data_type === "TYPE_STRING").map((one) => one.name);
const takesOnly = ({ input }, ...names) =>
  input.every((one) => one.optional || names.includes(one.name)) && names.every((name) => stringsIn(input).includes(name));

/** `listed` is the model's entry in /v1/models, if it has one. */
function formOf(model, config, listed) {
  const { inferfleet_input_schema: takes, inferfleet_output_schema: gives } = config.parameters ?? {};
  const hasScore = config.output.some((one) => one.name === "score" && /^TYPE_(FP|BF)/.test(one.data_type));
  const hasTranscript = ["text", "segments"].every((name) => stringsIn(config.output).includes(name));
  if (takes && gives) return predictForm(model, config, parseJson(takes.string_value || "{}"));
  if (!listed) return tensorForm(model, config);
  if (takesOnly(config, "query", "document") && hasScore) return rerankForm(model);
  if (takesOnly(config, "audio") && hasTranscript) return transcriptionForm(model);
  return "max_model_len" in listed ? generationForm(model) : embeddingForm(model);
}

function predictForm(model, config, schema) {
  const [fields, body] = schemaForm(schema);
  return { fields, call: () => ({ path: modelPath(model, "predict"), json: body(), streams: isDecoupled(config) }) };
}

function generationForm(model) {
  const fields = [
    textField("prompt", "", { required: true }),
    numberField("max_tokens", "optional", { step: 1, min: 1, value: 128 }),
    numberField("temperature", "optional · 0 is greedy", { min: 0 }),
    flagField("chat", "as a user's message, in the model's chat template", false),
    flagField("stream", "", true),
  ];
  const textOf = ({ choices: [choice] }) => choice?.text ?? (choice?.delta ?? choice?.message)?.content ?? "";
  const call = () => {
    const { prompt, chat, ...options } = readAll(fields);
    const json = { model, ...(chat ? { messages: [{ role: "user", content: prompt }] } : { prompt }), ...options };
    return { path: chat ? "v1/chat/completions" : "v1/completions", json, streams: options.stream, textOf, isError: (event) => "error" in event };
  };
  return { fields, call };
}

function embeddingForm(model) {
  const fields = [linesField("input")];
  return { fields, call: () => ({ path: "v1/embeddings", json: { model, ...readAll(fields) } }) };
}

function rerankForm(model) {
  const fields = [
    textField("query", "", { required: true, rows: 2 }),
    linesField("documents"),
    numberField("top_n", "optional", { step: 1, min: 1 }),
  ];
  return { fields, call: () => ({ path: "v2/rerank", json: { model, ...readAll(fields) } }) };
}

function transcriptionForm(model) {
  const fields = [
    fileField("file", "a recording", true),
    textField("language", "optional · a code such as en", { isOptional: true, isOneLine: true }),
    choiceField("response_format", "", ["json", "text", "srt", "vtt"]),
  ];
  return { fields, call: () => ({ path: "v1/audio/transcriptions", multipart: { model, ...readAll(fields) } }) };
}

function tensorForm(model, config) {
  const tensors = config.input.map((input) => tensorField(input, config));
  const sequence = config.sequence_batching ? sequenceFields(config.sequence_batching) : [];
  const call = () => {
    const inputs = tensors.map((one) => one.read()).filter(Boolean);
    const parameters = sequence.length ? readAll(sequence) : undefined;
    if (!isDecoupled(config)) return { path: modelPath(model, "infer"), json: { inputs, parameters } };
    const json = { ...Object.fromEntries(inputs.map(({ name, data }) => [name, data])), parameters };
    // An output may be called `error` too.
    return { path: modelPath(model, "generate_stream"), json, streams: true, isError: (event) => !("model_name" in event) };
  };
  return { fields: [...tensors, ...sequence], call };
}
