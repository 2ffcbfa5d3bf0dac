// What bypasses the firewall and why, beside each domain's picture; and the holds.

import { openHold } from "./actions.js";
import { alerts } from "./alerts.js";
import { h } from "./dom.js";
import { count, rate, sum } from "./format.js";
import { holds } from "./holds.js";
import { card, lines } from "./parts.js";
import { picture } from "./picture.js";

export const overview = (view) => [
  alerts(view.status),
  h("div", { class: "glance" },
    bypassing(view), h("div", { class: "stack" }, view.status.domains.map(picture))),
  holds(view),
];

function bypassing({ status: { domains }, found, operator }) {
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
