// The top of the page: problems, what bypasses the firewall and why, holds and revokes.

import { openHold, openRelease, openUndo } from "./actions.js";
import { card, h, lines, table } from "./dom.js";
import { count, duration, rate, sum } from "./format.js";
import { picture } from "./picture.js";

export const overview = (view) => [
  alerts(view.status),
  h("div", { class: "glance" },
    bypassing(view), h("div", { class: "stack" }, view.status.domains.map(picture))),
  holds(view),
];

function bypassing({ status: { domains }, found, operator }) {
  if (domains.every((d) => d.mode === "sensor-only")) return keptFromSensors(domains, operator);
  const total = domains.every((d) => d.rates) ? sum(domains.map((d) => d.rates.bypass)) : null;
  const shunts = sum(domains.map((d) => d.shunts.bypass));
  const standing = domains.flatMap((d) => d.standing_bypasses.map((s) => ({ ...s, domain: d.name })));
  const rest = shunts - sum(found.policies.map((p) => p.shunts));
  const reason = (key, name, detail, bits, target) =>
    h("li", { key }, h("div", {}, lines(name, detail)), h("strong", {}, rate(bits)),
      operator && h("button", { onclick: () => openHold(target), "aria-label": `Hold ${name}` }, "Hold"));
  return card("Around the firewall",
    operator && h("button", { class: "primary", onclick: () => openHold("all") }, "Hold all"),
    h("p", { class: `total ${total ? "bypass" : "soft"}` }, total === null ? "Not known" : rate(total)),
    h("p", { class: "soft" }, count(shunts, "bypass", "bypasses"),
      standing.length > 0 && `, and ${standing.length} standing in the config`),
    h("ul", { class: "reasons" },
      found.policies.map(({ policy, ...p }) =>
        reason(`policy:${policy}`, policy || "No policy", count(p.shunts, "bypass", "bypasses"),
          p.rate, policy && `policy:${policy}`)),
      rest > 0 && h("li", { class: "soft" }, `${count(rest, "more bypass", "more bypasses")}, in quieter policies`),
      standing.map((s) =>
        reason(`${s.domain}/${s.name}`, s.name,
          `${s.suspended ? `Suspended (${s.suspended})` : "Standing"} · ${s.host} ${s.proto} ${s.ports}`,
          s.rate, s.host))));
}

function keptFromSensors(domains, operator) {
  const total = domains.every((d) => d.rates) ? sum(domains.map((d) => d.rates.whitelist)) : null;
  return card("Around the sensors",
    operator && h("button", { class: "primary", onclick: () => openHold("all") }, "Hold all"),
    h("p", { class: `total ${total ? "whitelist" : "soft"}` }, total === null ? "Not known" : rate(total)),
    h("p", { class: "soft" }, count(sum(domains.map((d) => d.shunts.whitelist)), "whitelist")));
}

function* problems(status) {
  if (status.store_problem) yield `The store cannot be written: ${status.store_problem}`;
  if (status.election?.problem) yield `${status.election.problem}. No block, hold or revoke is confirmed`;
  for (const { name, problem } of status.election?.controllers ?? []) {
    if (problem) yield `Controller ${name}: ${problem}`;
  }
  for (const { name, domain, error, retried } of status.faults) {
    const then = retried ? "It is being started again" : "Its work may be undone";
    yield `Background task ${name}${domain ? ` of ${domain}` : ""} has failed: ${error}. ${then}`;
  }
  if (status.reload_problem) yield `The reload failed, and the old config is still in force: ${status.reload_problem}`;
  for (const { name, state, problem, rival_entries: rivals } of status.switches) {
    if (state !== "ready") yield `Switch ${name} is ${state}${problem ? `: ${problem}` : ""}`;
    if (rivals) yield `Switch ${name}: ${rivals} foreign entries can take packets from Spillway's`;
  }
  for (const domain of status.domains) {
    yield* [
      domain.observe_only && "observe-only, so no shunt is installed",
      domain.problem,
      domain.cluster?.problem,
      domain.return_warning,
      ...domain.standing_bypasses.map((s) => s.problem && `${s.name}: ${s.problem}`),
      ...domain.oversized.map((o) => `${o.prefix} alone is more than group ${o.group} can take`),
    ].filter(Boolean).map((text) => `${domain.name}: ${text}`);
  }
  for (const hold of status.holds) {
    if (!hold.confirmed) yield `The hold on ${hold.target} has yet to reach a switch or the store`;
  }
}

function alerts(status) {
  const items = [...problems(status)].map((text) => h("li", {}, text));
  return items.length > 0 && h("ul", { class: "card alerts", "aria-label": "Problems" }, items);
}

const SHOWN = 10;
/** Asks for one more revoke than is shown, to learn whether there are others. */
export const HOLDS_QUERY = { revokes: SHOWN + 1 };

const holds = (view) =>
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
