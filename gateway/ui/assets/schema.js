// Fields from a JSON Schema, as msgspec writes one.

const FORMAT_EXAMPLES = {
  date: "2030-01-31",
  time: "12:00:00Z",
  "date-time": "2030-01-31T12:00:00Z",
  duration: "PT60S",
  uuid: "00000000-0000-0000-0000-000000000000",
  decimal: "0",
};
// A type may hold itself.
const DEEPEST_EXAMPLE = 6;

const alternativesOf = (schema) => schema.anyOf ?? schema.oneOf ?? [];

/** Follows a reference, and takes `X | None` for X with `isNullable`. */
function resolve(schema, root) {
  const { $ref, anyOf, ...own } = schema;
  if ($ref) return { ...root.$defs?.[$ref.replace("#/$defs/", "")], ...own };
  const others = anyOf?.filter((one) => one.type !== "null");
  return others?.length === 1 ? { ...resolve(others[0], root), ...own, isNullable: anyOf.length > 1 } : schema;
}

/** The number nearest to 0 that the bounds allow, or one close to it. */
function exampleNumber({ type, minimum, maximum, exclusiveMinimum, exclusiveMaximum, multipleOf }) {
  const [above, below] = [Number(exclusiveMinimum ?? -Infinity), Number(exclusiveMaximum ?? Infinity)];
  const [least, most] = [Math.max(minimum ?? above, above), Math.min(maximum ?? below, below)];
  const step = Number(multipleOf ?? (type === "integer" ? 1 : Math.min(1, (most - least) / 2) || 1));
  const nearest = least > 0 ? step * Math.ceil(least / step) : most < 0 ? step * Math.floor(most / step) : 0;
  return nearest <= above ? nearest + step : nearest >= below ? nearest - step : nearest;
}

function exampleOf(given, root, depth = 0) {
  const schema = resolve(given, root);
  const inner = (one) => exampleOf(one || {}, root, depth + 1);
  const stated = [schema.examples?.[0], schema.default ?? undefined, schema.const, schema.enum?.[0]].find((one) => one !== undefined);
  if (stated !== undefined) return stated;
  if (depth > DEEPEST_EXAMPLE && (schema.isNullable || depth > 2 * DEEPEST_EXAMPLE)) return null;
  if (alternativesOf(schema).length) return inner(alternativesOf(schema)[0]);
  switch (schema.type) {
    case "string":
      return schema.contentEncoding ? "" : FORMAT_EXAMPLES[schema.format] ?? "text".padEnd(schema.minLength, "t").slice(0, schema.maxLength);
    case "integer":
    case "number":
      return exampleNumber(schema);
    case "boolean":
      return false;
    case "array":
      return schema.prefixItems?.map(inner) ??
        Array.from({ length: schema.minItems ?? (depth < DEEPEST_EXAMPLE ? 1 : 0) }, () => inner(schema.items));
    case "object":
      return Object.fromEntries((schema.required ?? []).map((name) => [name, inner(schema.properties?.[name])]));
    default:
      // An array of numbers has no type for its items.
      return schema.type === "null" ? null : 0;
  }
}

function schemaField(name, given, root, isRequired) {
  const schema = resolve(given, root);
  const isOptional = !isRequired || schema.isNullable;
  const usual = schema.default == null ? "" : `, ${writeJson(schema.default)} by default`;
  const noteOf = (kind) => [kind, isOptional && `optional${usual}`, schema.description].filter(Boolean).join(" · ");
  const choices = schema.enum ?? (schema.type === "boolean" && isOptional && [true, false]);
  const example = exampleOf(given, root);
  let made;
  if (choices) {
    made = choiceField(name, noteOf(), isOptional ? [undefined, ...choices] : choices);
  } else if (schema.type === "boolean") {
    made = flagField(name, noteOf(), false);
  } else if (schema.contentEncoding === "base64") {
    made = fileField(name, noteOf("a file"), !isOptional);
  } else if (schema.type === "string") {
    made = textField(name, noteOf(schema.format), { isOptional, value: !isOptional && (schema.format || schema.examples) ? example : "" });
  } else if (schema.type === "integer" || schema.type === "number") {
    const rules = { step: schema.type === "integer" ? 1 : "any", min: schema.minimum ?? "", max: schema.maximum ?? "" };
    made = numberField(name, noteOf(schema.type), isOptional ? rules : { ...rules, required: true, value: example });
  } else {
    made = jsonField(name, noteOf("JSON"), prettyJson(example), isOptional);
  }
  // One that may be null and has no default cannot be left out.
  return isRequired ? { ...made, read: () => made.read() ?? null } : made;
}

/** The fields, and a function that gives the body. What is not an object with named fields is one field. */
function schemaForm(root) {
  const { properties, required = [] } = resolve(root, root);
  if (!properties) {
    const only = schemaField("input", root, root, true);
    return [[only], only.read];
  }
  const fields = Object.entries(properties).map(([name, one]) => schemaField(name, one, root, required.includes(name)));
  return [fields, () => readAll(fields)];
}
