// One domain's paths, each drawn as thick as its share of the traffic.

import { card, facts, h, svg } from "./dom.js";
import { rate } from "./format.js";

const MIDDLE = 360, MAIN = 150, SENSORS = 250, MOST_GROUPS = 5;
const NAMES = {
  lan: "LAN", wan: "WAN", tap: "Taps", bypass: "Bypass", firewall: "Firewall", direct: "Direct",
  whitelist: "Whitelist", blocked: "Blocked", local: "Local",
};
const PATHS = {
  "science-dmz": ["bypass", "firewall", "whitelist", "blocked", "local", "lan", "wan"],
  inline: ["direct", "whitelist", "blocked", "local", "lan", "wan"],
  passive: ["tap", "whitelist", "local"],
  "sensor-only": ["tap", "whitelist"],
};

export function picture(domain) {
  const rates = domain.rates ?? { groups: {} };
  const open = domain.mode === "science-dmz" && rates.direct > 0;
  const pen = penFor(rates);
  const draw = { passive: tapped, "sensor-only": filtered }[domain.mode] ?? forwarded;
  const shapes = [draw(pen, domain, rates, open), sensors(pen, domain.groups, rates)].flat(Infinity).filter(Boolean);
  // The lines are drawn first, so that boxes cover them.
  shapes.sort((a, b) => (b.nodeName === "path") - (a.nodeName === "path"));
  return card(`Domain ${domain.name}`,
    h("span", { class: "soft" }, domain.mode, domain.switch && ` · switch ${domain.switches.join(", ")}`),
    svg("svg", { class: "picture", viewBox: "0 0 720 276", "aria-hidden": "true" }, shapes),
    facts([
      ["Unfiltered", open && rate(rates.direct)],
      ...PATHS[domain.mode].map((path) => [NAMES[path], rate(rates[path])]),
      ...domain.groups.map(({ name }) => [`Sensors ${name}`, rate(rates.groups[name])]),
    ], { class: "rates" }));
}

function penFor(rates) {
  const most = Math.max(1e6, rates.lan ?? 0, rates.wan ?? 0, rates.tap ?? 0);
  const line = (d, tone, bits) => svg("path", {
    d, class: bits > 0 ? tone : `${tone} idle`,
    "stroke-width": (1.5 + 10 * Math.sqrt(Math.min(1, (bits || 0) / most))).toFixed(1),
  });
  const box = (x, y, name, tone, bits, width = 100) =>
    svg("g", { class: tone, transform: `translate(${x} ${y})` },
      svg("rect", { x: -width / 2, y: -21, width, height: 42, rx: 8 }),
      svg("text", { y: -4 }, name), svg("text", { y: 13, class: "rate" }, rate(bits)));
  const path = (x, y, name, tone, width) => box(x, y, NAMES[name], tone, rates[name], width);
  return { line, box, path };
}

const lane = (y) => `M104 ${MAIN}C170 ${MAIN} 140 ${y} 206 ${y}H514C580 ${y} 550 ${MAIN} 616 ${MAIN}`;

function forwarded({ line, box, path }, domain, rates, open) {
  const ends = [
    line(`M54 ${MAIN}V86`, "soft", rates.local), path(54, 86, "local", "soft"),
    line(`M666 ${MAIN}V86`, "block", rates.blocked), path(666, 86, "blocked", "block"),
    path(54, MAIN, "lan", "soft"), path(666, MAIN, "wan", "soft"),
  ];
  if (domain.mode === "inline") {
    return [ends, line(lane(50), "whitelist", rates.whitelist), path(MIDDLE, 50, "whitelist", "whitelist"),
      line(lane(MAIN), "firewall", rates.direct), path(MIDDLE, MAIN, "direct", "firewall")];
  }
  const members = domain.cluster?.members;
  const name = members
    ? `Firewalls: ${members.filter((m) => m.state === "active").length} of ${members.length} active`
    : "Firewall";
  return [
    ends,
    line(lane(26), "bypass", rates.bypass), path(MIDDLE, 26, "bypass", "bypass", 120),
    open
      ? [line(lane(MAIN), "bad", rates.direct), box(MIDDLE, MAIN, "Unfiltered: no firewall", "bad", rates.direct, 180)]
      : [line(lane(MAIN), "firewall", rates.firewall),
        box(MIDDLE, MAIN, name, "firewall", rates.firewall, members ? 180 : 120)],
    // Whitelisted traffic is a part of the firewall's.
    line(`M${MIDDLE} 88V${MAIN}`, "whitelist", rates.whitelist),
    box(MIDDLE, 88, "Whitelist, via the firewall", "whitelist", rates.whitelist, 180),
  ];
}

const tapped = ({ line, box, path }, _domain, rates) => [
  line(`M54 ${MAIN}H206`, "soft", rates.tap), path(54, MAIN, "tap", "soft"),
  line(`M206 ${MAIN}V50H${MIDDLE}`, "whitelist", rates.whitelist),
  box(MIDDLE, 50, "Whitelist, not copied", "whitelist", rates.whitelist, 160),
  line(`M206 ${MAIN}H${MIDDLE}`, "soft", rates.local), box(MIDDLE, MAIN, "Local, copied", "soft", rates.local, 160),
];

function filtered({ line, box, path }, domain, rates) {
  const passed = domain.rates ? rates.tap - rates.whitelist : null;
  return [
    line(`M54 ${MAIN}H206`, "soft", rates.tap), path(54, MAIN, "tap", "soft"),
    line(`M206 ${MAIN}V50H${MIDDLE}`, "whitelist", rates.whitelist),
    box(MIDDLE, 50, "Kept from Zeek", "whitelist", rates.whitelist, 160),
    line(`M206 ${MAIN}H${MIDDLE}`, "good", passed), box(MIDDLE, MAIN, "Read by Zeek", "good", passed, 160),
  ];
}

function sensors({ line, box }, groups, rates) {
  const shown = groups.map(({ name, state }) => ({
    name: `Sensors ${name.length > 10 ? `${name.slice(0, 9)}…` : name}`,
    tone: { up: "good", filling: "good", down: "bad", silent: "bad" }[state] ?? "soft",
    bits: rates.groups[name],
  }));
  if (shown.length > MOST_GROUPS) {
    const rest = shown.splice(MOST_GROUPS - 1);
    const bits = rest[0].bits == null ? null : rest.reduce((all, group) => all + group.bits, 0);
    shown.push({ name: `${rest.length} more groups`, tone: "soft", bits });
  }
  return shown.map(({ name, tone, bits }, n) => {
    const x = MIDDLE + 140 * (n - (shown.length - 1) / 2);
    return [line(`M206 ${MAIN}V202H${x}V${SENSORS}`, "good", bits), box(x, SENSORS, name, tone, bits, 130)];
  });
}
