// Builds elements, such as cards and tables, and updates the page without losing focus or selection.

const HANDLERS = ["onclick", "oninput", "onsubmit"];
// Control characters, and the marks that hide text or reverse its direction.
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

/** Builds an element. A string child becomes text, never markup. `key` identifies it among siblings. */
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

const TONES = {
  up: "good", active: "good", ready: "good", connected: "good",
  standby: "soft", drained: "soft", disabled: "soft",
  down: "bad", silent: "bad", disconnected: "bad",
  bypass: "bypass", whitelist: "whitelist", block: "block",
};

export const tag = (word) => h("span", { class: `tag ${TONES[word] ?? "warn"}` }, word);

export const card = (title, beside, ...body) =>
  h("section", { class: "card", key: title, "aria-label": title },
    h("div", { class: "bar" }, h("h2", {}, title), beside), body);

/** Shows a line that may be cut short, above a fainter one. */
export const lines = (first, second) => [
  h("div", { title: printable(first) }, first || "–"),
  second && h("div", { class: "soft", title: printable(second) }, second),
];

/** Shows a file's name above its directory, because a long path would be cut before the name. */
export function file(path) {
  const cut = path.replace(/\/+$/, "").lastIndexOf("/") + 1;
  return lines(path.slice(cut), path.slice(0, cut));
}

export const facts = (pairs, attributes = {}) =>
  h("dl", attributes, pairs.filter(([, value]) => value)
    .map(([name, value]) => [h("dt", {}, name), h("dd", {}, value)]));

/** A column is [heading, class, attributes], and a row { cells, ...attributes }. */
export function table(columns, rows, whenEmpty) {
  if (!rows.length) return h("p", { class: "empty" }, whenEmpty);
  const head = columns.map(([heading, kind, more]) => h("th", { class: kind, ...more }, heading));
  const body = rows.map(({ cells, ...attributes }) =>
    h("tr", attributes, cells.map((cell, n) => h("td", { class: columns[n][1] }, cell))));
  return h("div", { class: "scroll", key: "table" },
    h("table", {}, h("thead", {}, h("tr", {}, head)), h("tbody", {}, body)));
}
