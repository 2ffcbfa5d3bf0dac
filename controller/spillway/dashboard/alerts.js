// All that needs attention, in the controller's own words.

import { h } from "./dom.js";

function* problems(status) {
  if (status.store_problem) yield `The store cannot be written: ${status.store_problem}`;
  for (const { name, domain, error, retried } of status.faults) {
    const then = retried ? "It is being started again" : "Its work may be undone";
    yield `Background task ${name}${domain ? ` of ${domain}` : ""} has failed: ${error}. ${then}`;
  }
  if (status.reload_problem) yield `The reload failed, and the old config holds: ${status.reload_problem}`;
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

export function alerts(status) {
  const items = [...problems(status)].map((text) => h("li", {}, text));
  return items.length > 0 && h("ul", { class: "card alerts", "aria-label": "Problems" }, items);
}
