// Build elements, and bring the page in line with them without losing focus or selection.

const HANDLERS = ["onclick", "oninput", "onsubmit"];
// Controls, and the marks that hide text or reverse its direction.
const UNPRINTABLE = /[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu;

export const $ = (selector) => document.querySelector(selector);

export const printable = (text) =>
  String(text).replace(UNPRINTABLE, (c) => `\\u{${c.codePointAt(0).toString(16)}}`);

const present = (value) => value != null && value !== false;
const nodesOf = (children) =>
  children.flat(Infinity).filter((child) => present(child) && child !== "")
    .map((child) => (child instanceof Node ? child : new Text(printable(child))));

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "key" || HANDLERS.includes(name)) element[name] = value;
    else if (present(value)) element.setAttribute(name, value);
  }
  element.append(...nodesOf(children));
  return element;
}

/** A child that is no element becomes text, never markup. `key` tells it from its siblings. */
export const h = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** Give `parent` these children, touching only what differs. */
export function render(parent, ...children) {
  const spare = [...parent.childNodes];
  const nodes = nodesOf(children).map((wanted) => {
    const at = spare.findIndex((n) => n.nodeName === wanted.nodeName && n.key === wanted.key);
    return at < 0 ? wanted : update(spare.splice(at, 1)[0], wanted);
  });
  for (const node of spare) node.remove();
  nodes.forEach((node, at) => {
    // Moving an element takes its focus, so the others move around it.
    if (node.contains(document.activeElement)) {
      while (parent.childNodes[at] !== node) parent.append(parent.childNodes[at]);
    } else if (parent.childNodes[at] !== node) {
      parent.insertBefore(node, parent.childNodes[at] ?? null);
    }
  });
}

function update(node, wanted) {
  if (node instanceof Text) {
    if (node.data !== wanted.data) node.data = wanted.data;
    return node;
  }
  for (const name of node.getAttributeNames()) {
    if (!wanted.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  for (const name of HANDLERS) node[name] = wanted[name];
  render(node, [...wanted.childNodes]);
  return node;
}
