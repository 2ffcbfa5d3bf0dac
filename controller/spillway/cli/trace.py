"""`spillway trace`."""

import re
from collections.abc import Iterator

import click

from spillway.api.client import Client
from spillway.api.inspection import Path, Place, TraceQuery
from spillway.api.messages import ShuntView
from spillway.api.values import printable
from spillway.cli.common import Parsed, json_option, print_json, with_client
from spillway.cli.shunts import parse_end
from spillway.model.shunt import End

_PROTOCOLS = {"icmp": 1, "tcp": 6, "udp": 17, "gre": 47, "esp": 50, "icmpv6": 58, "sctp": 132}
_FLAGS = {"fin": 1, "syn": 2, "rst": 4, "psh": 8, "ack": 16, "urg": 32, "ece": 64, "cwr": 128}


def _parse_flags(text: str) -> int:
    names = set(re.split("[,+| -]", text.lower())) - {"", "none"}
    if not names <= _FLAGS.keys():
        raise ValueError(f"expected none, or some of {','.join(_FLAGS)}")
    return sum(_FLAGS[name] for name in names)


def _parse_proto(text: str) -> int:
    if text.lower() in _PROTOCOLS:
        return _PROTOCOLS[text.lower()]
    if re.fullmatch("[0-9]{1,3}", text) and int(text) < 256:
        return int(text)
    raise ValueError(f"expected a number up to 255, or one of {', '.join(_PROTOCOLS)}")


@click.command()
@click.argument("source", type=Parsed("source", parse_end))
@click.argument("destination", type=Parsed("destination", parse_end))
@click.option(
    "--proto", type=Parsed("proto", _parse_proto), default="tcp", help="Or udp, icmp, a number."
)
@click.option("--flags", type=Parsed("flags", _parse_flags), help="As syn,ack. Default: ack.")
@click.option("--fragment", type=click.Choice(["first", "later"]), help="It is an IP fragment.")
@click.option("--in-port", type=int, help="Default: the switch port where the source lives.")
@click.option("--domain", help="Default: each that has one of the addresses.")
@json_option
@with_client
async def trace(
    client: Client,
    source: End,
    destination: End,
    proto: int,
    flags: int | None,
    as_json: bool,
    **options: object,
) -> None:
    """Tell which path a packet takes, and why. No packet is sent.

    SOURCE and DESTINATION are like 192.0.2.10:40000 or [2001:db8::10]:443. The port may be
    left out.
    """
    if flags is not None and proto != _PROTOCOLS["tcp"]:
        raise click.UsageError("only TCP has --flags")
    if proto == _PROTOCOLS["icmp"] and source.host.version == 6:
        proto = _PROTOCOLS["icmpv6"]
    packet = {
        "src": source.host,
        "src_port": source.port,
        "dst": destination.host,
        "dst_port": destination.port,
        "proto": proto,
        "flags": _FLAGS["ack"] if flags is None else flags,
    }
    found = await client.trace(TraceQuery.model_validate(packet | options))
    if as_json:
        print_json(found.model_dump(mode="json"))
    else:
        click.echo("\n\n".join("\n".join(map(printable, _lines(path))) for path in found.paths))


def _lines(path: Path) -> Iterator[str]:
    yield f"{path.domain}, on switch {path.switch}: {_verdict(path)}"
    for number, hop in enumerate(path.hops, start=1):
        leaves = ", ".join(map(_place, hop.leaves)) or "dropped"
        yield f"  {number}. {_place(hop.enters)} -> {leaves}"
        yield f"     {hop.entry.purpose}: {hop.entry.match}" if hop.entry else "     no entry"
    if path.standing_bypass:
        yield f"Because of standing bypass {path.standing_bypass}, in the config"
    for shunt in path.shunts:
        yield f"Because of {_shunt(shunt)}"
        labels = {
            "policy": shunt.policy,
            "user": shunt.user,
            "path": shunt.path,
            "note": shunt.note,
        }
        yield from (f"  {name + ':':7} {value}" for name, value in labels.items() if value)
    yield from (f"Not because of {_shunt(shunt)}" for shunt in path.other_shunts)
    yield from (f"Warning: {warning}." for warning in path.warnings)


def _verdict(path: Path) -> str:
    places = [place for hop in path.hops for place in hop.leaves]
    exits = ", ".join(_place(place) for place in places if place.kind in ("lan", "wan"))
    walls = [place.name for place in places if place.kind == "firewall"]
    sensors = ", ".join(place.name or "" for place in places if place.kind == "sensor")
    copies = f"copied to {sensors}" if sensors else "no sensor sees it"
    if path.hops[0].enters.kind == "tap":
        return copies
    if not exits:
        return f"dropped; {copies}"
    if path.hops[0].enters.kind == "firewall":
        return f"to {exits}"
    way = "directly"
    if walls:
        way = f"through firewall {walls[0]}" if walls[0] else "through the firewall"
    return f"{way} to {exits}; {copies}"


def _place(place: Place) -> str:
    if place.kind == "sensor":
        return f"sensor {place.name} of group {place.group} (port {place.port})"
    if place.kind == "firewall":
        return f"{place.name or 'the firewall'}'s {place.side} (port {place.port})"
    return f"{'tap' if place.kind == 'tap' else place.kind.upper()} port {place.port}"


def _shunt(shunt: ShuntView) -> str:
    return f"{shunt.action} {shunt.client}/{shunt.id}: {shunt.match}"
