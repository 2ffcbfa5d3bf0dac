// Numbers, times and matches, as people read them.

function scaled(value, unit) {
  let step = 0;
  for (; value >= 999.5 && step < 5; step++) value /= 1000;
  return `${step ? Number(value.toPrecision(3)) : Math.round(value)} ${["", ..."kMGTP"][step]}${unit}`;
}

export const rate = (bits) => (bits == null ? "–" : scaled(bits, "b/s"));
export const number = (n) => n.toLocaleString("en");
export const count = (n, one, many = `${one}s`) => `${number(n)} ${n === 1 ? one : many}`;
export const percent = (share) => `${Math.round(100 * share)}%`;
export const sum = (values) => values.reduce((total, value) => total + value, 0);
export const keyOf = (shunt) => `${shunt.client}/${shunt.id}`;

export const carried = (shunt) =>
  (shunt.bytes_complete ? "" : "≥ ") + scaled(shunt.bytes_out + shunt.bytes_in, "B");

export function duration(seconds) {
  const s = Math.max(0, Math.floor(seconds));
  if (s < 60) return `${s}s`;
  if (s < 3600) return `${Math.floor(s / 60)}m ${s % 60}s`;
  if (s < 86400) return `${Math.floor(s / 3600)}h ${Math.floor(s / 60) % 60}m`;
  return `${Math.floor(s / 86400)}d ${Math.floor(s / 3600) % 24}h`;
}

export const moment = (seconds) =>
  new Date(1000 * seconds).toLocaleString(undefined, {
    month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", hourCycle: "h23",
  });

const end = (host, port) => `${host.includes(":") ? `[${host}]` : host}:${port ?? "*"}`;

export const match = (m) =>
  m.prefix ?? `${end(m.orig_h, m.orig_p)} ↔ ${end(m.resp_h, m.resp_p)}${m.vlan ? ` vlan ${m.vlan}` : ""}`;
