"""The options of `spillway init` that describe a border, and the questions that stand for them."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import click

from spillway.api.values import (
    ID_PATTERN,
    IPAddress,
    parse_address,
    parse_dpid,
    parse_network,
)
from spillway.cli.common import Parsed
from spillway.config.generate.border import (
    LOOPBACK,
    Border,
    FirewallPorts,
    LanPort,
    SensorPort,
    example,
)

Command = TypeVar("Command", bound=Callable[..., Any])


def _parse_dpid(text: str) -> int:
    """Parse a datapath id, which `ovs-vsctl get` prints in quotes."""
    return parse_dpid(text.strip('"'))


def _parse_port(text: str) -> int:
    if not re.fullmatch("[0-9]{1,10}", text) or int(text) == 0:
        raise ValueError("expected a port's OpenFlow number, as `ovs-ofctl show` lists it")
    return int(text)


def _parse_lan(text: str) -> LanPort:
    port, equals, prefixes = text.partition("=")
    if not equals:
        raise ValueError("expected a port and its prefixes, such as 1=192.0.2.0/24,2001:db8::/48")
    return LanPort(_parse_port(port), tuple(map(parse_network, prefixes.split(","))))


def _parse_firewall(text: str) -> FirewallPorts:
    if len(ports := text.split(",")) != 2:
        raise ValueError("expected the ports of the inside and the outside, such as 4,5")
    return FirewallPorts(*map(_parse_port, ports))


def _parse_sensor(text: str) -> SensorPort:
    name, equals, port = text.partition("=")
    if not equals or not re.fullmatch(ID_PATTERN, name):
        raise ValueError("expected a name from Zeek's node.cfg and a port, such as worker-1=6")
    return SensorPort(name, _parse_port(port))


def _parse_own_address(text: str) -> IPAddress:
    if (address := parse_address(text)).is_unspecified or address.is_multicast:
        raise ValueError("expected the one address at which other hosts reach the controller")
    return address


@dataclass(frozen=True)
class _Option:
    """An option whose help is also the question for it."""

    name: str
    metavar: str
    parse: Callable[[str], object]
    help: str
    repeats: bool = False

    def ask(self, default: str | None = None) -> Any:
        def parse(answer: str) -> object:
            words = answer.split() if self.repeats else [answer.strip()]
            values = tuple(Parsed(self.name, self.parse).convert(w, None, None) for w in words)
            if not values:
                raise click.BadParameter("give at least one")
            return values if self.repeats else values[0]

        form = f"{self.metavar}; several, with spaces between" if self.repeats else self.metavar
        return click.prompt(f"{self.help} ({form})", default=default, value_proc=parse, err=True)


_OPTIONS = {
    option.name: option
    for option in (
        _Option("dpid", "DPID", _parse_dpid, "The switch's datapath id"),
        _Option("lan", "PORT=PREFIX,...", _parse_lan, "A campus port and its prefixes", True),
        _Option("wan", "PORT", _parse_port, "The port to the outside"),
        _Option("firewall", "INSIDE,OUTSIDE", _parse_firewall, "The two ports to the firewall"),
        _Option("tap", "PORT", _parse_port, "A tap's port, on a switch with no firewall", True),
        _Option("local", "PREFIX", parse_network, "A local prefix in the taps' traffic", True),
        _Option("sensor", "NAME=PORT", _parse_sensor, "A sensor in node.cfg and its port", True),
        _Option("transfer_nodes", "PREFIX", parse_network, "The hosts that Zeek may shunt", True),
        _Option("address", "ADDRESS", _parse_own_address, "The controller's management address"),
    )
}
_AROUND_FIREWALL = ("lan", "wan", "firewall")
_ON_TAPS = ("tap", "local")


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def border_options(command: Command) -> Command:
    """Add the options whose values `read_border` takes."""
    options = [
        click.option(
            _flag(each.name),
            type=Parsed(each.metavar, each.parse),
            multiple=each.repeats,
            help=f"{each.help}.{' Repeatable.' * each.repeats}",
        )
        for each in _OPTIONS.values()
    ]
    options += [
        click.option("--routed", is_flag=True, help="The firewall routes, and does not bridge."),
        click.option("--no-agent", is_flag=True, help="The firewall is not Linux: make no agent."),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def read_border(options: dict[str, Any], *, may_ask: bool, ask_all: bool) -> Border:
    """Return the border that the options describe, or else an example.

    With `may_ask`, the user is asked for what a description lacks. With `ask_all`, the user is
    asked for a whole description if no option is given.
    """
    given = {n: v for n, v in options.items() if v is not None and v is not False and v != ()}
    interview = may_ask and ask_all and not given
    if not interview and given.keys() <= {"dpid"}:
        return example(given.get("dpid", 1))
    taps = [name for name in _ON_TAPS if name in given]
    others = [name for name in (*_AROUND_FIREWALL, "routed", "no_agent") if name in given]
    if taps and others:
        raise click.UsageError(
            f"{_flag(taps[0])} is for a switch on taps, and {_flag(others[0])} for one "
            "around a firewall; give one kind"
        )
    kind = _ask_kind(given) if interview else "taps" if taps else "firewall"
    needed = [
        "dpid",
        *(_ON_TAPS if kind == "taps" else (*_AROUND_FIREWALL, "transfer_nodes")),
        "sensor",
    ]
    missing = [name for name in needed if name not in given]
    if missing and not may_ask:
        raise click.UsageError(f"this border also needs {', '.join(map(_flag, missing))}")
    given |= {name: _OPTIONS[name].ask() for name in missing}
    if interview:
        given["address"] = _OPTIONS["address"].ask(default=str(LOOPBACK))
    return Border(
        dpid=given["dpid"],
        sensors=given["sensor"],
        lans=given.get("lan", ()),
        wan=given.get("wan"),
        firewall=given.get("firewall"),
        routed=given.get("routed", False),
        agent=kind != "taps" and not given.get("no_agent"),
        taps=given.get("tap", ()),
        local_prefixes=given.get("local", ()),
        transfer_nodes=given.get("transfer_nodes", ()),
        address=given.get("address", LOOPBACK),
    )


def _ask_kind(given: dict[str, Any]) -> str:
    """Ask what the switch is cabled to, and add the flags that follow from that to `given`."""
    question = "Is the switch around a firewall that is a bridge or a router, or is it on taps?"
    kind: str = click.prompt(question, type=click.Choice(["bridge", "router", "taps"]), err=True)
    if kind != "taps":
        given["routed"] = kind == "router"
        given["no_agent"] = not click.confirm("Is the firewall Linux?", default=True, err=True)
    return kind
