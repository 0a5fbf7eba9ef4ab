// Fields for a model's input tensors, and for a sequence's parameters.

// A text area with more values than this is too slow to use.
const LARGEST_EXAMPLE = 500_000;

function exampleTensor(dims, datatype) {
  const sizes = dims.map(Math.abs);
  if (sizes.reduce((product, size) => product * size, 1) > LARGEST_EXAMPLE) return "";
  return writeJson(sizes.reduceRight((inner, size) => Array(size).fill(inner), { BYTES: "text", BOOL: false }[datatype] ?? 0));
}

/** [[1, 2, 3], [4, 5, 6]] has the shape [2, 3]. */
function shapeOf(data) {
  if (!Array.isArray(data)) return [];
  const [first = [], ...others] = data.map(shapeOf);
  if (others.some((shape) => String(shape) !== String(first))) throw new Error("its lists differ in length");
  return [data.length, ...first];
}

/** It reads as an entry of a request's `inputs`. */
function tensorField({ name, data_type, dims, optional }, config) {
  const datatype = data_type === "TYPE_STRING" ? "BYTES" : data_type.replace("TYPE_", "");
  const wanted = config.max_batch_size ? [-1, ...dims] : dims;
  const note = `${datatype} ${writeJson(wanted)}${optional ? " · optional" : ""}`;
  const asTensor = (data) => ({ name, datatype, shape: shapeOf(data), data: Array.isArray(data) ? data : [data] });
  return jsonField(name, note, exampleTensor(wanted, datatype), optional, asTensor);
}

/** The id starts at random, so that a trial does not restart a caller's sequence. */
function sequenceFields({ control_input = [] }) {
  const isNamed = control_input.flatMap((input) => input.control).some((one) => one.kind === "CONTROL_SEQUENCE_CORRID" && one.data_type === "TYPE_STRING");
  const id = textField("sequence_id", isNamed ? "a string" : "a number or a string",
    { isOneLine: true, required: true, value: Math.ceil(Math.random() * 1e9) });
  return [
    { ...id, read: () => (!isNamed && /^\d+$/.test(id.read()) ? BigInt(id.read()) : id.read()) },
    flagField("sequence_start", "", true),
    flagField("sequence_end", "", false),
  ];
}
