// The pieces that every view is made of.

import { h, printable } from "./dom.js";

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

/** A line that may be cut short, over a quieter one. */
export const lines = (first, second) => [
  h("div", { title: printable(first) }, first || "–"),
  second && h("div", { class: "soft", title: printable(second) }, second),
];

/** A file's name over its directory, since a long path would lose the name. */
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
