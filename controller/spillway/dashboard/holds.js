// What operators keep out: holds, and revokes that stop a shunt from coming back.

import { openRelease, openUndo } from "./actions.js";
import { h } from "./dom.js";
import { duration } from "./format.js";
import { card, lines, table } from "./parts.js";

const SHOWN = 10;
/** One more than is shown tells whether there are others. */
export const HOLDS_QUERY = { revokes: SHOWN + 1 };

export const holds = (view) =>
  view.status.holds.length > 0 &&
  card("Holds", null, listed(view, "Target", view.status.holds, (hold) =>
    h("button", { onclick: () => openRelease(hold) }, "Release")));

export const revokes = (view) =>
  view.revokes.length > 0 &&
  card("Revokes in force", null,
    listed(view, "Kept from coming back", view.revokes.slice(0, SHOWN), (revoke) =>
      h("button", { onclick: () => openUndo(revoke), "aria-label": `Undo ${revoke.target}` }, "Undo")),
    view.revokes.length > SHOWN &&
      h("p", { class: "soft" }, `These are the newest ${SHOWN}. The command "spillway hold list" has more.`));

function listed({ now, operator }, heading, items, control) {
  const columns = [[heading], ["Reason", "wide"], ["By", "narrow"], ["Time left", "number"], ["", "number"]];
  return table(columns, items.map((item) => ({
    key: item.id,
    cells: [
      lines(item.target, item.domains?.join(", ")), lines(item.reason), lines(item.actor),
      duration(item.until - now), operator && control(item),
    ],
  })));
}
