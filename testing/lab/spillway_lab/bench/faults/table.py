"""Read the switch's table with Open vSwitch's own tool, and none of the controller's code."""

import math
import re
from collections.abc import Iterable
from time import monotonic
from typing import NamedTuple

from spillway_lab.network import BRIDGE
from spillway_lab.ovs import without_samples
from spillway_lab.processes import run
from spillway_lab.requirements import LabError

_LINE = re.compile(
    r" cookie=(?P<cookie>\w+), duration=(?P<age>[\d.]+)s,.*?(?: hard_timeout=(?P<timeout>\d+),)?"
    r"(?: [a-z_]+)* (?:priority=(?P<priority>\d+),?)?(?P<match>\S*) ?actions=(?P<actions>\S+)"
)
_DEFAULT_PRIORITY = 0x8000


class Entry(NamedTuple):
    cookie: str
    priority: int
    match: str
    actions: str
    # The switch should remove the entry after this many seconds.
    time_left: float = math.inf
    switch: str = BRIDGE

    @property
    def rule(self) -> str:
        return f"{self.match} actions={self.actions}{on_switch(self.switch)}"

    @property
    def flow_mod(self) -> str:
        """The entry as `ovs-ofctl add-flows` reads it."""
        return f"cookie={self.cookie},priority={self.priority},{self.match} actions={self.actions}"

    def field(self, name: str) -> str | None:
        return field_of(self.match, name)

    def __str__(self) -> str:
        return self.flow_mod + on_switch(self.switch)


class Reading(NamedTuple):
    """The switches' tables, each as it was at some moment between two times."""

    began: float
    ended: float
    entries: list[Entry]


def on_switch(switch: str) -> str:
    return "" if switch == BRIDGE else f" on {switch}"


def field_of(match: str, name: str) -> str | None:
    return f",{match}".partition(f",{name}=")[2].partition(",")[0] or None


def ofctl(command: str, *arguments: object, stdin: str = "", switch: str = BRIDGE) -> str:
    options = "-O", "OpenFlow13", "--no-names", "--timeout=30"
    return run("ovs-ofctl", *options, command, switch, *arguments, stdin=stdin)


def read_tables(switches: Iterable[str]) -> Reading | None:
    """Read the tables. Return None if a switch is not running."""
    began = monotonic()
    try:
        texts = {switch: ofctl("dump-flows", switch=switch) for switch in switches}
    except LabError:
        return None
    ended = monotonic()
    return Reading(began, ended, [e for switch, text in texts.items() for e in parse(text, switch)])


def parse(text: str, switch: str = BRIDGE) -> list[Entry]:
    lines = without_samples(text).splitlines()
    return [_entry(line, switch) for line in lines if not line.startswith("OFPST_FLOW")]


def _entry(line: str, switch: str) -> Entry:
    if (parts := _LINE.fullmatch(line)) is None:
        raise LabError(f"cannot read this entry of the switch's: {line}")
    left = int(parts["timeout"]) - float(parts["age"]) if parts["timeout"] else math.inf
    priority = int(parts["priority"] or _DEFAULT_PRIORITY)
    return Entry(parts["cookie"], priority, parts["match"], parts["actions"], left, switch)
