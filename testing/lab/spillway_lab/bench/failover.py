"""What a change of members does to live connections, through two firewalls and a standby."""

import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from ipaddress import ip_address, ip_network
from typing import NamedTuple

from spillway_lab import mishaps
from spillway_lab.crowd import ADDRESSES, Bulk, Crowd, Probe, member_serving
from spillway_lab.firewall import Firewall
from spillway_lab.lab import Lab, Settings, running
from spillway_lab.processes import wait_for

# Traffic runs for this long before a change, and after it.
_MARGIN = 0.5
# How long a connection has to show that it lives.
_PATIENCE = 5.0

Change = Callable[[Lab, Firewall], AbstractContextManager[None]]
CHANGES: dict[str, Change] = {
    "link": lambda _lab, member: mishaps.link_cut(member),
    "silent": mishaps.hung,
    "drain": mishaps.drained,
    "scale_out": lambda lab, _member: mishaps.resized(lab, 3),
}


class Trial(NamedTuple):
    survived: int
    gap_ms: float
    bulk_whole: bool
    # The connections whose member changed, and those of them that survived.
    moved: int
    moved_survived: int


class Summary(NamedTuple):
    """The worst of some trials."""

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


def measure(
    connections: int, repeats: int, tell: Callable[[str], None], *, without_groups: bool
) -> dict[str, Summary]:
    trials: dict[str, list[Trial]] = {}
    with running(settings()) as lab, Crowd(connections) as crowd:
        for name, change in CHANGES.items():
            tell(name)
            trials[name] = [trial(lab, crowd, change) for _ in range(repeats)]
    if without_groups:
        tell("link, without groups")
        with running(settings(groups=False)) as lab, Crowd(connections) as crowd:
            trials["link_without_groups"] = [
                trial(lab, crowd, CHANGES["link"]) for _ in range(repeats)
            ]
    tell("the control")
    with running(settings("none")) as lab, Crowd(connections) as crowd:
        trials["control"] = [trial(lab, crowd, CHANGES["link"])]
    return {name: _summary(each) for name, each in trials.items()}


def trial(lab: Lab, crowd: Crowd, change: Change) -> Trial:
    """The change befalls the member that the probe and the bulk transfer cross."""
    lab.wait_for_cluster()
    before, probe, bulk = _members(lab), Probe(), Bulk()
    victim = member_serving(lab)
    with ExitStack() as lasting:
        with bulk.running(), probe.running():
            time.sleep(_MARGIN)
            lasting.enter_context(change(lab, victim))
            # Asking the controller would take the processor from it, at the worst moment.
            time.sleep(_MARGIN)
            wait_for("the change", lambda: _members(lab) != before)
            time.sleep(_MARGIN)
        after, alive = _members(lab), crowd.alive(_PATIENCE)
    moved = {address for address in ADDRESSES if before[address] != after[address]}
    return Trial(
        len(alive),
        probe.gap_ms,
        bulk.whole,
        sum(client.getsockname()[0] in moved for client, _ in crowd.pairs),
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
