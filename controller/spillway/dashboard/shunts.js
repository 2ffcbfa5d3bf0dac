// The live shunts, a page at a time, and the latest that have ended. The controller searches and
// sorts. Rows do not move while the pointer or the focus is on them.

import { openShunt, refresh } from "./actions.js";
import { $, card, file, h, lines, render, table, tag } from "./dom.js";
import { carried, duration, keyOf, match, moment, number, rate } from "./format.js";

const PAGE = 25;
const area = $("#shunts");
const query = { q: "", action: "", sort: "rate", descending: true, offset: 0, limit: PAGE };
let rows = [], asked = false, typing;

export const searchQuery = () => ({ ...query, follow: rows.map(keyOf).join(",") });

function ask(changes) {
  Object.assign(query, { offset: 0 }, changes);
  asked = true;
  refresh();
}

function inUse() {
  const body = area.querySelector("tbody"), selection = getSelection();
  return body && (body.matches(":hover, :has(:focus-visible)") || $("dialog").open
    || (!selection.isCollapsed && selection.containsNode(body, true)));
}

/** Updates the rows without moving any, even one whose shunt has ended. New rows go below. */
function inPlace(found) {
  const live = new Map([...found.followed, ...found.shunts].map((s) => [keyOf(s), s]));
  const shown = new Set(rows.map(keyOf));
  return [
    ...rows.map((shunt) => live.get(keyOf(shunt)) ?? { ...shunt, ended: true }),
    ...found.shunts.filter((shunt) => !shown.has(keyOf(shunt))),
  ].slice(0, PAGE);
}

export function showShunts(view) {
  const { found } = view, still = !asked && inUse();
  if (!still && query.offset > 0 && query.offset >= found.matching) return ask({});
  rows = still ? inPlace(found) : found.shunts;
  asked = false;
  const columns = [
    ["Action", "narrow"], ["Match", "wide"], ["Policy and user"], ["Path"],
    sortable("Rate", "rate", true), sortable("Carried", "bytes", true),
    sortable("Time left", "deadline", false), ["", "number", { "aria-label": "Actions" }],
  ];
  render(area,
    table(columns, rows.map((shunt) => row(shunt, view)),
      found.total ? "No shunt matches." : "There is no shunt."),
    found.total > 0 && pager(found, still));
}

function sortable(heading, sort, descendingFirst) {
  const now = query.sort === sort, descending = now ? !query.descending : descendingFirst;
  return [h("button", { onclick: () => ask({ sort, descending }) }, heading), "number",
    { "aria-sort": now && (query.descending ? "descending" : "ascending") }];
}

function row(shunt, { now, operator }) {
  const verb = operator ? "Revoke" : "Details";
  const left = shunt.deadline === null ? "permanent" : duration(shunt.deadline - now);
  return {
    key: keyOf(shunt),
    class: shunt.ended && "ended",
    cells: [
      tag(shunt.action),
      lines(match(shunt.match), `${shunt.match.proto ?? "ip"} · ${shunt.domain} · ${keyOf(shunt)}`),
      lines(shunt.policy, shunt.user), shunt.path ? file(shunt.path) : lines("", shunt.note),
      rate(shunt.ended ? null : shunt.rate), carried(shunt), shunt.ended ? "ended" : left,
      // The `disabled` attribute would take the focus off the button.
      h("button", {
        "aria-label": `${verb} ${keyOf(shunt)}`,
        "aria-disabled": shunt.ended && "true",
        onclick: () => shunt.ended || openShunt(shunt, operator),
      }, verb),
    ],
  };
}

function pager({ matching, total }, still) {
  const last = Math.min(matching, query.offset + PAGE);
  const step = (name, offset, possible) =>
    h("button", { "aria-disabled": !possible && "true", onclick: () => possible && ask({ offset }) }, name);
  return h("div", { class: "bar foot", key: "pager" },
    h("span", { class: "soft" },
      `${number(Math.min(last, query.offset + 1))}–${number(last)} of ${number(matching)}`,
      matching < total && ` that match, among ${number(total)}`,
      still && " · the order is paused while you use the rows"),
    matching > PAGE && [
      step("Previous", query.offset - PAGE, query.offset > 0),
      step("Next", query.offset + PAGE, last < matching),
    ]);
}

// The overview keeps its height while the pointer is on the rows, so that it cannot move them.
area.onpointerenter = () => { $("#overview").style.height = `${$("#overview").getBoundingClientRect().height}px`; };
area.onpointerleave = () => { $("#overview").style.height = ""; };
$("#search").oninput = ({ target }) => {
  clearTimeout(typing);
  typing = setTimeout(() => ask({ q: target.value }), 200);
};
$("#action").onchange = ({ target }) => ask({ action: target.value });
document.addEventListener("keydown", (event) => {
  if (event.key === "/" && !event.target.matches("input") && !$("dialog").open) {
    event.preventDefault();
    $("#search").focus();
  }
});

const HISTORY_COLUMNS = [
  ["Action", "narrow"], ["Match", "wide"], ["Policy and user"], ["Path"], ["Ended"],
  ["Carried", "number"], ["Lasted", "number"],
];

export function history({ shunts = [], failure }) {
  const rows = shunts.map((shunt) => ({
    key: keyOf(shunt),
    cells: [
      tag(shunt.action),
      lines(match(shunt.match), `${shunt.observed ? "only observed · " : ""}${keyOf(shunt)}`),
      lines(shunt.policy, shunt.user), file(shunt.path), lines(moment(shunt.ended_at), shunt.end_reason),
      carried(shunt), duration(shunt.ended_at - shunt.installed_at),
    ],
  }));
  return card("Recent history", null,
    table(HISTORY_COLUMNS, rows, failure ? `It cannot be read: ${failure.message}` : "No shunt has ended yet."));
}
