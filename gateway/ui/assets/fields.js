// The playground's controls. A field is an `element` and a `read`, which gives undefined for what is to be left out.

/** `read` may throw, and its message then gets the field's name. */
function field(name, note, input, read) {
  const element = h(input.type === "checkbox" ? "label.field.flag" : "label.field", h("span", h("bdi", name), " ", h("small", note)), input);
  const readOrBlame = () => {
    try {
      return read();
    } catch (error) {
      input.focus();
      throw new Error(`${name}: ${error.message}`);
    }
  };
  return { name, element, read: readOrBlame };
}

const readAll = (fields) => Object.fromEntries(fields.map((one) => [one.name, one.read()]));

function textField(name, note, { isOptional, isOneLine, ...properties } = {}) {
  const input = isOneLine ? control("input", { autocapitalize: "off", ...properties }) : control("textarea", { rows: 3, ...properties });
  return field(name, note, input, () => (isOptional && !input.value ? undefined : input.value));
}

function linesField(name) {
  const input = control("textarea", { rows: 4, required: true });
  return field(name, "one on each line", input, () => input.value.split("\n").filter((line) => line.trim()));
}

function numberField(name, note, properties) {
  const input = control("input", { type: "number", step: "any", ...properties });
  // The control also takes 007 and .5, which JSON does not.
  const exact = (text) => (/^-?\d+$/.test(text) ? BigInt(text) : Number(text));
  return field(name, note, input, () => (input.value ? exact(input.value) : undefined));
}

function flagField(name, note, checked) {
  const input = control("input", { type: "checkbox", checked });
  return field(name, note, input, () => input.checked);
}

/** A choice of undefined leaves the field out. */
function choiceField(name, note, choices) {
  const words = (choice) => (choice === undefined ? "(left out)" : typeof choice === "string" ? choice : writeJson(choice));
  const input = h("select", choices.map((choice) => h("option", words(choice))));
  return field(name, note, input, () => choices[input.selectedIndex]);
}

function fileField(name, note, required) {
  const input = control("input", { type: "file", required });
  return field(name, note, input, () => input.files[0]);
}

/** An optional one starts empty, and shows its example as a hint. */
function jsonField(name, note, example, isOptional, convert = (value) => value) {
  const start = isOptional ? { placeholder: example.slice(0, 200) } : { value: example, required: true };
  const input = control("textarea.code", { rows: 3, spellcheck: false, autocapitalize: "off", ...start });
  return field(name, note, input, () => (isOptional && !input.value.trim() ? undefined : convert(parseJson(input.value))));
}
