"""Faults and changes for a member of the lab's cluster. Each lasts until its `with` block ends."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from spillway_lab.cables import ip
from spillway_lab.firewall import Firewall
from spillway_lab.lab import Lab
from spillway_lab.processes import run


@contextmanager
def link_cut(member: Firewall, interface: str = "outside") -> Iterator[None]:
    ip(member.name, f"link set {interface} down")
    try:
        yield
    finally:
        ip(member.name, f"link set {interface} up")


@contextmanager
def hung(lab: Lab, member: Firewall) -> Iterator[None]:
    """Make a member stop forwarding and stop reporting, while its links stay up."""
    dropping = "table bridge hung { chain c { type filter hook prerouting priority -300; drop; }; }"
    run("nft", dropping, host=member.name)
    os.killpg(lab.agents[member.name].process.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.killpg(lab.agents[member.name].process.pid, signal.SIGCONT)
        run("nft", "delete table bridge hung", host=member.name)


@contextmanager
def drained(lab: Lab, member: Firewall) -> Iterator[None]:
    lab.api(lambda api: api.drain_member("campus", member.name))
    try:
        yield
    finally:
        lab.api(lambda api: api.restore_member("campus", member.name))


@contextmanager
def resized(lab: Lab, active: int) -> Iterator[None]:
    lab.api(lambda api: api.resize("campus", active))
    try:
        yield
    finally:
        lab.api(lambda api: api.resize("campus", None))
