// The newest of the shunts that have ended.

import { carried, duration, keyOf, match, moment } from "./format.js";
import { card, file, lines, table, tag } from "./parts.js";

const COLUMNS = [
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
    table(COLUMNS, rows, failure ? `It cannot be read: ${failure.message}` : "No shunt has ended yet."));
}
