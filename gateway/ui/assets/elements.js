// Elements and numbers. Text only ever becomes a text node, so no name or id can become markup.

const part = (id) => document.getElementById(id);

/** `h("p.note.bad", "text", child)`. Children that are null, false or empty are left out. */
function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  if (classes.length) element.className = classes.join(" ");
  element.append(...children.flat().filter(Boolean));
  return element;
}

const control = (selector, properties, ...children) => Object.assign(h(selector, ...children), properties);

function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

/** Tells `patch` which item of a list this is, wherever it has moved to. */
function keyed(key, element) {
  element.dataset.key = key;
  return element;
}

/** Makes `parent` show `children`, and keeps the elements that it can, so that focus and opened details stay. */
function patch(parent, children) {
  const kindOf = (node) => `${node.nodeName} ${node.dataset?.key}`;
  const unused = Map.groupBy(parent.childNodes, kindOf);
  const nodes = children.map((fresh) => {
    const old = unused.get(kindOf(fresh))?.shift();
    return old ? update(old, fresh) : fresh;
  });
  for (const node of [...unused.values()].flat()) node.remove();
  nodes.forEach((node, index) => {
    // Moving an element takes the focus from it, so the others move around it.
    if (node.contains(document.activeElement)) while (parent.childNodes[index] !== node) parent.childNodes[index].remove();
    else if (parent.childNodes[index] !== node) parent.insertBefore(node, parent.childNodes[index] ?? null);
  });
}

function update(old, fresh) {
  if (old.isEqualNode(fresh)) return old;
  if (old instanceof Text) return Object.assign(old, { data: fresh.data });
  for (const name of old.getAttributeNames()) if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) {
    // The page's policy refuses a style that is set as an attribute.
    if (name === "style") old.style.cssText = value;
    else old.setAttribute(name, value);
  }
  patch(old, [...fresh.childNodes]);
  return old;
}

function sized(property, share, element) {
  element.style[property] = `${100 * Math.min(1, share || 0)}%`;
  return element;
}

const sum = (values) => values.reduce((total, value) => total + value, 0);
const plural = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const percent = (share) => `${Math.round(100 * share)}%`;

function number(value) {
  if (value == null) return "–";
  return value.toLocaleString("en", { maximumFractionDigits: value < 1 ? 2 : value < 100 ? 1 : 0 });
}

const bytes = (size) => (size < 2 ** 30 ? `${number(Math.round(size / 2 ** 20))} MiB` : `${number(size / 2 ** 30)} GiB`);

function duration(seconds) {
  if (seconds == null) return "–";
  const [scale, unit] = seconds < 1e-3 ? [1e6, "µs"] : seconds < 1 ? [1e3, "ms"] : [1, "s"];
  const value = Math.max(0, seconds * scale);
  return `${value.toFixed(value < 10 && unit !== "µs" ? 1 : 0)} ${unit}`;
}
