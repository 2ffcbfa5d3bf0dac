// Each domain's sensors and firewalls.

import { card, h, lines, table, tag } from "./dom.js";
import { count, number, percent, rate } from "./format.js";

const MOST_PREFIXES = 200;

const loadBar = (share, name) =>
  [h("meter", { value: share, low: 0.7, high: 0.9, optimum: 0, "aria-label": name }), percent(share)];

export const equipment = (status) =>
  h("div", { class: "stack" }, status.domains.map((domain) =>
    domain.mode === "sensor-only" ? filters(domain) : [sensors(domain, status), firewalls(domain)]));

function filters(domain) {
  const columns = [["Sensor"], ["State"], ["Read by Zeek"], ["Kept from Zeek"], ["Entries", "number"]];
  return card(`Sensors of ${domain.name}`, null, table(columns, domain.filters.map((each) => ({
    key: each.name,
    cells: [
      lines(each.name, Object.entries(each.interfaces).map(([name, mode]) => `${name} (${mode})`).join(", ")),
      tag(each.state), rate(each.passed), rate(each.dropped), each.entries === null ? "–" : number(each.entries),
    ],
  }))));
}

function sensors(domain, status) {
  const columns = [["Sensor"], ["State", "narrow"], ["Reported load"], ["Sent to its group"], ["Assignment", "wide"]];
  const rows = domain.groups.flatMap((group) => group.sensors.map((sensor) => {
    const prefixes = domain.assignment[group.name], bits = domain.rates?.groups[group.name];
    return {
      key: sensor.name,
      cells: [
        lines(sensor.name, `group ${group.name} (${group.state}) · port ${sensor.port}`),
        tag(sensor.state),
        sensor.load === null ? "–" : [loadBar(sensor.load, "Load"), sensor.dropped > 0
          && h("div", { class: "bad" }, `drops ${(100 * sensor.dropped).toPrecision(2)}%`)],
        lines(rate(bits), `of ${rate(group.capacity)}`),
        lines(prefixes.slice(0, MOST_PREFIXES).join(", "), count(prefixes.length, "prefix", "prefixes")),
      ],
    };
  }));
  const tables = status.switches.filter((s) => domain.switches.includes(s.name))
    .map((s) => `Switch ${s.name}: ${number(s.entries)} of ${number(s.max_entries)} entries`);
  return card(`Sensors of ${domain.name}`,
    h("span", { class: "soft" }, tables.join(" · ")),
    table(columns, rows, "There is no sensor."));
}

function firewalls({ name, mode, cluster, agents }) {
  if (mode !== "science-dmz") return null;
  const title = `Firewalls of ${name}`;
  if (!cluster) {
    const rows = Object.entries(agents).map(([agent, up]) =>
      ({ key: agent, cells: [agent, tag(up ? "connected" : "disconnected")] }));
    return card(title, null, table([["Agent"], ["State"]], rows, "One firewall, with no agent."));
  }
  const columns = [["Member"], ["State", "narrow"], ["Share of addresses"], ["Rate"], ["Problem", "wide"]];
  return card(title, h("span", { class: "soft" }, `${cluster.wanted_active} should be active`),
    table(columns, cluster.members.map((m) => ({
      key: m.name,
      cells: [m.name, tag(m.state), percent(m.share), rate(m.rate), lines(m.problem ?? "")],
    }))));
}
