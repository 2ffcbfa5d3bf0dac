"""Generate the marking rules, with which one line of policy can mark a connection.

Loading them again keeps the site's policy.
"""

import re

from spillway_firewall.config import INTERFACE_PATTERN, Config, Verdict
from spillway_firewall.marks import ACTION, IN_PORT, OUT_PORT, MarkField

_EVERY_BIT = 0xFFFFFFFF


def nftables(config: Config, lan: str, wan: str) -> str:
    sides = _sides(config, lan, wan)
    ports, recorded = [], []
    for part, selector in ((IN_PORT, "iifname"), (OUT_PORT, "oifname")):
        for interface, number in sides.items():
            ports.append(f'{selector} "{interface}" {_set("meta mark", part, number)}')
            recorded.append(
                f"ct mark & {part.flag:#010x} == 0 {_is('meta mark', part, number)} "
                f"{_set('ct mark', part, number)}"
            )
    both = IN_PORT.flag | OUT_PORT.flag
    marking = [
        f"meta mark & {both:#010x} != {both:#010x} return",
        *(f"{_is('ct mark', ACTION, number)} drop" for number in _blocking(config)),
        *recorded,
        f"ct mark & {ACTION.flag:#010x} == 0 jump shunt_policy",
    ]
    verdicts = [
        _chain("inet", verdict, [_set("ct mark", ACTION, number)])
        for verdict, number in _verdicts(config).items()
    ]
    family = "inet" if config.routed else "bridge"
    bridge_table = [
        "# Only a bridge chain knows the ports, and only an inet chain knows the connection.",
        "add table bridge spillway",
    ]
    policy = "#   add rule inet spillway shunt_policy"
    return "\n".join(
        [
            "# Load this with `nft -f`, and then add policy, one line for each rule:",
            f"{policy} ip daddr 192.0.2.10 tcp dport 5201 goto shunt",
            f"{policy} tcp dport 443 ct bytes > 100000000 goto shunt",
            f"{policy} ip saddr 203.0.113.0/24 udp dport 9000 goto block",
            "",
            "add table inet spillway",
            *([] if config.routed else bridge_table),
            _chain(family, "ports", ports, hook="forward priority filter"),
            "add chain inet spillway shunt_policy",
            "",
            *verdicts,
            "# This comes after the firewall's own rules, so it sees only what they let through.",
            _chain("inet", "marking", marking, hook="postrouting priority mangle"),
        ]
    )


def iptables(config: Config, lan: str, wan: str) -> str:
    if config.routed:
        raise ValueError(
            "the iptables rules match a bridge's ports, and this firewall routes; "
            "use `spillway-firewall rules nftables`"
        )
    sides = _sides(config, lan, wan)
    crossings = [
        f"-m physdev --physdev-is-bridged --physdev-in {a} --physdev-out {b}"
        for a, b in ((lan, wan), (wan, lan))
    ]
    port_marks = [
        IN_PORT.bits(sides[a]) | OUT_PORT.bits(sides[b]) for a, b in ((lan, wan), (wan, lan))
    ]
    action, ports = f"{ACTION.mask:#010x}", f"{IN_PORT.mask | OUT_PORT.mask:#010x}"
    flag = f"{ACTION.flag:#010x}"
    chains = {
        f"SPILLWAY_{verdict.upper()}": [f"-j MARK --set-xmark {ACTION.bits(number):#010x}/{action}"]
        for verdict, number in _verdicts(config).items()
    }
    chains["SPILLWAY_MARKING"] = [
        *(f"-m connmark --mark {ACTION.bits(n):#010x}/{action} -j DROP" for n in _blocking(config)),
        *(
            f"{crossing} -m connmark --mark 0/{IN_PORT.flag:#010x} "
            f"-j CONNMARK --set-xmark {mark:#010x}/{ports}"
            for crossing, mark in zip(crossings, port_marks, strict=True)
        ),
        f"-m connmark --mark {flag}/{flag} -j RETURN",
        "-j NFSHUNT_POLICY",
        f"-m mark --mark {flag}/{flag} -j CONNMARK --save-mark --nfmask {action} --ctmask {action}",
    ]
    chains["SPILLWAY"] = [f"{crossing} -g SPILLWAY_MARKING" for crossing in crossings]
    steps = ["chain NFSHUNT_POLICY"]
    for name, rules in chains.items():
        steps += [
            "",
            f"chain {name}",
            f"mangle -F {name}",
            *(f"mangle -A {name} {r}" for r in rules),
        ]
    steps += [
        "",
        "mangle -C POSTROUTING -j SPILLWAY 2>/dev/null || mangle -A POSTROUTING -j SPILLWAY",
    ]
    policy = "#   iptables -t mangle -A NFSHUNT_POLICY"
    return "\n".join(
        [
            "#!/bin/sh",
            "# Run this, and then add policy, one line for each rule:",
            f"{policy} -d 192.0.2.10 -p tcp --dport 5201 -g SPILLWAY_SHUNT",
            f"{policy} -p tcp -m connbytes --connbytes 100000000 --connbytes-dir both"
            " --connbytes-mode bytes -g SPILLWAY_SHUNT",
            f"{policy} -s 203.0.113.0/24 -p udp --dport 9000 -g SPILLWAY_BLOCK",
            "set -e",
            'PATH="$PATH:/usr/sbin:/sbin"',
            'mangle() { "$tables" -w -t mangle "$@"; }',
            'chain() { mangle -S "$1" >/dev/null 2>&1 || mangle -N "$1"; }',
            "",
            "for tables in iptables ip6tables; do",
            *(f"    {step}".rstrip() for step in steps),
            "done",
            "",
        ]
    )


def _sides(config: Config, lan: str, wan: str) -> dict[str, int]:
    for name in (lan, wan):
        if not re.fullmatch(INTERFACE_PATTERN, name):
            raise ValueError(f"{name!r} is not an interface's name")
    if lan == wan:
        raise ValueError(f"both sides are {lan}; each side needs its own interface")
    return {lan: config.lan_number, wan: config.wan_number}


def _verdicts(config: Config) -> dict[Verdict, int]:
    return {v: number for v in Verdict if (number := config.number_of(v)) is not None}


def _blocking(config: Config) -> list[int]:
    return [number for number, verdict in config.mark_actions.items() if verdict is Verdict.BLOCK]


def _is(mark: str, part: MarkField, number: int) -> str:
    return f"{mark} & {part.mask:#010x} == {part.bits(number):#010x}"


def _set(mark: str, part: MarkField, number: int) -> str:
    return f"{mark} set {mark} & {_EVERY_BIT ^ part.mask:#010x} | {part.bits(number):#010x}"


def _chain(family: str, name: str, rules: list[str], hook: str = "") -> str:
    chain = f"{family} spillway {name}"
    lines = [f"add chain {chain}" + (f" {{ type filter hook {hook}; }}" if hook else "")]
    lines += [f"flush chain {chain}", *(f"add rule {chain} {rule}" for rule in rules)]
    return "\n".join(lines) + "\n"
