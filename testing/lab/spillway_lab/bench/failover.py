"""`spillway bench failover` measures what a change of members does to live connections.

The cluster has two active firewalls and a standby.
"""

import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from ipaddress import ip_address, ip_network
from typing import NamedTuple

import click

from spillway.cli.common import json_option, print_json, print_table
from spillway_lab import member_faults
from spillway_lab.bench.common import progress, quick_option, sandboxed
from spillway_lab.firewall import Firewall
from spillway_lab.lab import Lab, Settings, running
from spillway_lab.processes import wait_for
from spillway_lab.traffic import ADDRESSES, BulkTransfer, OpenConnections, UdpStream, member_serving

# Traffic runs for this long before a change, and after it.
_MARGIN = 0.5
# A connection has this long to show that it is alive.
_REPLY_TIMEOUT = 5.0

Change = Callable[[Lab, Firewall], AbstractContextManager[None]]
CHANGES: dict[str, Change] = {
    "link": lambda _lab, member: member_faults.link_cut(member),
    "silent": member_faults.hung,
    "drain": member_faults.drained,
    "scale_out": lambda lab, _member: member_faults.resized(lab, 3),
}


class Trial(NamedTuple):
    survived: int
    gap_ms: float
    bulk_whole: bool
    # These count the connections whose member changed, and those of them that survived.
    moved: int
    moved_survived: int


class Summary(NamedTuple):
    """The worst results of several trials."""

    survived: int
    gap_ms: float
    bulk_whole: bool
    moved: int
    moved_survived: int
    median_gap_ms: float


def settings(level: str = "established", *, groups: bool = True) -> Settings:
    cluster = {"level": level, "hold_down": "1s"}
    return Settings(
        zeek=False, members=3, cluster=cluster, groups=groups, rtt_ms=0, firewall_mbps=None
    )


def measure(connections: int, repeats: int, *, without_groups: bool) -> dict[str, Summary]:
    trials: dict[str, list[Trial]] = {}
    with running(settings()) as lab, OpenConnections(connections) as opened:
        for name, change in CHANGES.items():
            progress(name)
            trials[name] = [trial(lab, opened, change) for _ in range(repeats)]
    if without_groups:
        progress("link, without groups")
        with running(settings(groups=False)) as lab, OpenConnections(connections) as opened:
            trials["link_without_groups"] = [
                trial(lab, opened, CHANGES["link"]) for _ in range(repeats)
            ]
    progress("the control")
    with running(settings("none")) as lab, OpenConnections(connections) as opened:
        trials["control"] = [trial(lab, opened, CHANGES["link"])]
    return {name: _summary(each) for name, each in trials.items()}


def trial(lab: Lab, opened: OpenConnections, change: Change) -> Trial:
    """Apply a change to the member that the UDP stream and the bulk transfer cross."""
    lab.wait_for_cluster()
    before, stream, bulk = _members(lab), UdpStream(), BulkTransfer()
    victim = member_serving(lab)
    with ExitStack() as faults:
        with bulk.running(), stream.running():
            time.sleep(_MARGIN)
            faults.enter_context(change(lab, victim))
            # Wait before polling the controller, which needs the processor most at this moment.
            time.sleep(_MARGIN)
            wait_for("the change", lambda: _members(lab) != before)
            time.sleep(_MARGIN)
        after, alive = _members(lab), opened.alive(_REPLY_TIMEOUT)
    moved = {address for address in ADDRESSES if before[address] != after[address]}
    return Trial(
        len(alive),
        stream.gap_ms,
        bulk.whole,
        sum(client.getsockname()[0] in moved for client, _ in opened.pairs),
        sum(client.getsockname()[0] in moved for client in alive),
    )


def _members(lab: Lab) -> dict[str, str]:
    members = lab.cluster().members
    slots = {ip_network(slot): member.name for member in members for slot in member.slots}
    return {a: name for slot, name in slots.items() for a in ADDRESSES if ip_address(a) in slot}


def _summary(trials: list[Trial]) -> Summary:
    worst, gaps = min(trials, key=lambda each: each.survived), [each.gap_ms for each in trials]
    whole = all(each.bulk_whole for each in trials)
    median = round(statistics.median(gaps), 1)
    return Summary(
        worst.survived, round(max(gaps), 1), whole, worst.moved, worst.moved_survived, median
    )


@click.command()
@quick_option
@json_option
def failover(quick: bool, as_json: bool) -> None:
    """Fail, drain and add members of a firewall cluster, under live connections."""
    connections, repeats = (100, 1) if quick else (1000, 3)
    with sandboxed():
        changes = measure(connections, repeats, without_groups=not quick)
    link, control = changes["link"], changes["control"]
    if as_json:
        headline = {
            "survived": link.survived,
            "gap_ms": link.gap_ms,
            "control_survived": control.survived,
        }
        each = {name: summary._asdict() for name, summary in changes.items()}
        print_json({"connections": connections, **headline, "repeats": repeats, "changes": each})
        return
    print_table(
        ["change", "survived", "of those moved", "longest gap", "median", "bulk transfer"],
        (
            (
                name.replace("_", " "),
                f"{c.survived}/{connections}",
                f"{c.moved_survived}/{c.moved}",
                f"{c.gap_ms} ms",
                f"{c.median_gap_ms} ms",
                "whole" if c.bulk_whole else "broken",
            )
            for name, c in changes.items()
        ),
    )
    click.echo(
        f"\nThe worst of {repeats} trials each. The control cuts a link at level none, once."
    )
