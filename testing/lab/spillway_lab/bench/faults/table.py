"""Read the switch's table with Open vSwitch's own tool, and none of the controller's code."""

import math
import re
from time import monotonic
from typing import NamedTuple

from spillway_lab.network import BRIDGE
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

    @property
    def rule(self) -> str:
        return f"{self.match} actions={self.actions}"

    def field(self, name: str) -> str | None:
        return field_of(self.match, name)

    def __str__(self) -> str:
        return f"cookie={self.cookie},priority={self.priority},{self.rule}"


class Reading(NamedTuple):
    """The table as it was at some moment between two times."""

    began: float
    ended: float
    entries: list[Entry]


def field_of(match: str, name: str) -> str | None:
    return f",{match}".partition(f",{name}=")[2].partition(",")[0] or None


def ofctl(command: str, *arguments: object, stdin: str = "") -> str:
    options = "-O", "OpenFlow13", "--no-names", "--timeout=30"
    return run("ovs-ofctl", *options, command, BRIDGE, *arguments, stdin=stdin)


def read_table() -> Reading | None:
    """Read the table. Return None if the switch is not running."""
    began = monotonic()
    try:
        text = ofctl("dump-flows")
    except LabError:
        return None
    return Reading(began, monotonic(), parse(text))


def parse(text: str) -> list[Entry]:
    return [_entry(line) for line in text.splitlines() if not line.startswith("OFPST_FLOW")]


def _entry(line: str) -> Entry:
    if (parts := _LINE.fullmatch(line)) is None:
        raise LabError(f"cannot read this entry of the switch's: {line}")
    left = int(parts["timeout"]) - float(parts["age"]) if parts["timeout"] else math.inf
    priority = int(parts["priority"] or _DEFAULT_PRIORITY)
    return Entry(parts["cookie"], priority, parts["match"], parts["actions"], left)
