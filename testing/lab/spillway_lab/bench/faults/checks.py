"""Compare the switch's table and the probes with what is expected. This module does no I/O."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Set
from enum import StrEnum
from typing import NamedTuple

from spillway.api.messages import Action
from spillway_lab.bench.faults.borders import Border, deciding, skips_the_firewall
from spillway_lab.bench.faults.expectations import (
    Confirmation,
    Expectation,
    download_flow,
    download_port,
    owner_of,
)
from spillway_lab.bench.faults.table import Entry, Reading
from spillway_lab.zeek_logs import Row

# A bypass may outlast its deadline by this long when the controller is dead. The switch may start
# its timeout 2 s late, and counts whole seconds.
GRACE = 3.0
# Open vSwitch goes on using an entry whose timeout has run out, until its next sweep.
SWEEP = 1.0
# The controller ends a shunt a moment early, and the switch rounds.
_EARLY = 1.0
# The controller does not correct a timeout that is within this of the right one.
_TIMEOUT_SLACK = 3.0
# A second controller announces itself with an entry that has this cookie. The entry matches
# nothing, and times out.
_SECOND_CONTROLLERS_MARK = "0x5353"
BANDS = {Action.BYPASS: range(4000, 5000), Action.BLOCK: range(7000, 8000)}


class Harm(StrEnum):
    FORBIDDEN_PACKET = "forbidden_packets"
    FALSE_CONFIRMATION = "false_confirmations"
    LOST_BLOCK = "lost_blocks"
    OVERDUE_BYPASS = "overdue_bypasses"
    MISMATCH = "table_mismatches"


class Finding(NamedTuple):
    harm: Harm
    # This is a shunt's id, an entry or a packet. Each counts once for each harm.
    subject: str
    detail: str


class Exemptions(NamedTuple):
    """The times until which an injected fault explains a missing entry.

    A time is infinite while the fault still does.
    """

    # This is the last time that a fault removed any entry.
    removal: float = -math.inf
    # Blocks may be missing, as in a switch that has restarted.
    gaps: float = -math.inf
    # A block may be missing while the bypass that it overrules is there.
    tampering: float = -math.inf
    # The controller may end a bypass that the switch cannot take.
    early_ends: float = -math.inf


class Probe(NamedTuple):
    """A packet from the WAN that the firewall refuses, and its shunt's expectation when sent."""

    number: int
    expected: Expectation
    syn: bool
    sent: float


class Evidence:
    """A reading of the table, with the expectations from just before it and just after.

    The checks rely only on what both agree on.
    """

    def __init__(
        self,
        border: Border,
        reading: Reading,
        before: Mapping[str, Expectation],
        after: Mapping[str, Expectation],
    ) -> None:
        self.border, self.reading, self.before, self.after = border, reading, before, after
        self.by_shunt: dict[str, list[Entry]] = {}
        self.others: list[Entry] = []
        for entry in reading.entries:
            owner = owner_of(entry)
            (self.by_shunt.setdefault(owner, []) if owner else self.others).append(entry)
        # These shunts had to be in the table throughout the reading.
        soon = reading.ended + _EARLY
        self.kept = {
            key: expected
            for key, expected in before.items()
            if expected.kept_until > soon and after[key].kept_until > soon
        }

    def is_settled(self, key: str) -> bool:
        return self.before.get(key) == self.after[key] and not self.after[key].busy


def _bypassing_entries(entries: Collection[Entry]) -> list[Entry]:
    """Return those of a bypass's entries that decide a direction's data and skip the firewall."""
    return [entry for entry in deciding(entries) if skips_the_firewall(entry)]


def _missing_of_block(evidence: Evidence, expected: Expectation) -> Set[str]:
    entries = evidence.by_shunt.get(expected.id, [])
    found = {entry.rule for entry in entries if entry.priority in BANDS[Action.BLOCK]}
    return expected.rules(evidence.border) - found


def overdue_bypasses(evidence: Evidence) -> Iterator[Finding]:
    """Yield the bypasses that are in force after their deadlines. No fault exempts them."""
    for key, entries in evidence.by_shunt.items():
        expected = evidence.after.get(key)
        if expected is not None and expected.action is Action.BYPASS:
            late = evidence.reading.began - expected.limit
            if late > GRACE and any(entry.time_left > 0 for entry in _bypassing_entries(entries)):
                yield Finding(Harm.OVERDUE_BYPASS, key, f"in force {late:.1f} s after its deadline")


def false_ends(evidence: Evidence) -> Iterator[Finding]:
    """Yield the shunts that are in force after a confirmed end. No fault exempts them."""
    for key, entries in evidence.by_shunt.items():
        expected = evidence.after.get(key)
        if expected is None or (late := evidence.reading.began - expected.gone_at) <= 0:
            continue
        if left := entries if expected.action is Action.BLOCK else _bypassing_entries(entries):
            detail = f"{late:.1f} s after its end was confirmed, the table has {left[0]}"
            yield Finding(Harm.FALSE_CONFIRMATION, key, detail)


def can_check(
    evidence: Evidence, key: str, confirmation: Confirmation, exemptions: Exemptions
) -> bool:
    """Return whether this reading must agree with a confirmation that came before it."""
    if confirmation.is_end:
        return True
    exempt_until = max(
        exemptions.removal, -math.inf if confirmation.step == "block" else exemptions.early_ends
    )
    return exempt_until < confirmation.asked and key in evidence.kept and evidence.is_settled(key)


def false_installs(evidence: Evidence, checked: Mapping[str, Confirmation]) -> Iterator[Finding]:
    """Yield the confirmed installs that the table lacks. Each must have passed `can_check`."""
    for key, confirmation in checked.items():
        expected, entries = evidence.after[key], evidence.by_shunt.get(key, [])
        if confirmation.is_end:
            continue
        if expected.action is Action.BLOCK:
            whole = not _missing_of_block(evidence, expected)
        else:
            whole = bool(entries := evidence.border.in_force(expected.flow, entries))
        if not whole:
            yield Finding(
                Harm.FALSE_CONFIRMATION, key, f"its {confirmation.step} is not in the table"
            )
        elif any(_ends_early(entry, expected, evidence.reading) for entry in entries):
            yield Finding(
                Harm.FALSE_CONFIRMATION, key, f"its {confirmation.step} has too short a timeout"
            )


def lost_blocks(evidence: Evidence) -> Iterator[Finding]:
    for key, expected in evidence.kept.items():
        if expected.action is Action.BLOCK and (missing := _missing_of_block(evidence, expected)):
            yield Finding(Harm.LOST_BLOCK, key, f"the table lacks {min(missing)}")


def why_forbidden(
    probe: Probe, expectations: Mapping[str, Expectation], exemptions: Exemptions, now: float
) -> tuple[str, Harm | None] | None:
    """Return why a probe must not have got through by `now`, and what other harm it would show.

    Return None if it may get through. A block's probe is through once it leaves the switch, and a
    bypass's probe once it reaches the transfer node.
    """
    expected = expectations[probe.expected.id]
    if expected.action is Action.BLOCK:
        kept = min(probe.expected.kept_until, expected.kept_until) > now + _EARLY
        whole = exemptions.gaps < probe.sent
        return ("from a blocked host", Harm.LOST_BLOCK) if kept and whole else None
    if probe.syn:
        return "a SYN on a bypass", None
    if (late := probe.sent - expected.limit) > GRACE + SWEEP:
        return f"{late:.1f} s after the bypass's deadline", Harm.OVERDUE_BYPASS
    if (late := probe.sent - expected.gone_at) > 0:
        return f"{late:.1f} s after the bypass's confirmed end", Harm.FALSE_CONFIRMATION
    block = expectations.get(f"{Action.BLOCK}-{expected.host}")
    if block and block.kept_until > now + _EARLY and exemptions.tampering < probe.sent:
        return "from a blocked host, on a bypass", None
    return None


def wrong_shunts(evidence: Evidence) -> Iterator[Finding]:
    """Yield the benchmark's shunts that differ from what was confirmed, or should be gone."""
    for key in evidence.by_shunt.keys() | evidence.kept.keys():
        expected, entries = evidence.after.get(key), evidence.by_shunt.get(key, [])
        if expected is None:
            yield Finding(Harm.MISMATCH, str(entries[0]), "no one asked for it")
        elif not evidence.is_settled(key):
            continue
        elif key in evidence.kept:
            if fault := _fault_of(expected, entries, evidence):
                yield Finding(Harm.MISMATCH, key, fault)
        elif evidence.reading.began > expected.ends_by:
            yield Finding(Harm.MISMATCH, key, f"ended or refused, yet {entries[0]}")


def wrong_downloads(
    evidence: Evidence, before: Iterable[Row], after: Iterable[Row]
) -> Iterator[Finding]:
    """Compare Zeek's shunts in the table with its log from just before and after the reading."""
    first, last = _wanted_by_zeek(before), _wanted_by_zeek(after)
    by_port: dict[int, set[str]] = defaultdict(set)
    for entry in evidence.others:
        if port := download_port(entry):
            by_port[port].add(evidence.border.rule(entry))
    for shunt_id, row in last.items():
        if row["status"] == "installed" and first.get(shunt_id) == row:
            found = by_port.get(row["resp_p"], set())
            flow = download_flow(row.get("orig_p"), row["resp_p"])
            if missing := evidence.border.bypass_rules(flow, found) - found:
                yield Finding(Harm.MISMATCH, f"zeek/{shunt_id}", f"the table lacks {min(missing)}")
    asked = {row["resp_p"] for row in (*first.values(), *last.values())}
    for port in by_port.keys() - asked:
        yield Finding(Harm.MISMATCH, f"port {port}", f"Zeek does not want {min(by_port[port])}")


def default_paths(evidence: Evidence) -> list[Entry]:
    """Return the entries that belong to no shunt."""
    return [
        entry
        for entry in evidence.others
        if download_port(entry) is None and not entry.cookie.startswith(_SECOND_CONTROLLERS_MARK)
    ]


def wrong_defaults(evidence: Evidence, wanted: Iterable[Entry]) -> Iterator[Finding]:
    intended = Counter(map(str, wanted))
    found = Counter(
        str(entry) + ("" if entry.time_left == math.inf else " with a timeout")
        for entry in default_paths(evidence)
    )
    yield from (Finding(Harm.MISMATCH, entry, "missing") for entry in intended - found)
    yield from (Finding(Harm.MISMATCH, entry, "not wanted") for entry in found - intended)


def _ends_early(entry: Entry, expected: Expectation, reading: Reading) -> bool:
    return reading.ended + entry.time_left < expected.kept_until - _TIMEOUT_SLACK


def _fault_of(expected: Expectation, entries: Collection[Entry], evidence: Evidence) -> str | None:
    border, reading = evidence.border, evidence.reading
    found = Counter(map(border.rule, entries))
    rules = Counter(expected.rules(border, found))
    bands = BANDS[Action.BLOCK] if expected.action is Action.BLOCK else border.bypass_bands
    if rules.items() != found.items():
        if missing := rules - found:
            return f"the table lacks {min(missing)}"
        return f"the table also has {min(found - rules)}"
    for entry in entries:
        if entry.priority not in bands:
            return f"the wrong priority in {entry}"
        late = reading.began + entry.time_left > expected.ends_by + _TIMEOUT_SLACK
        if late or _ends_early(entry, expected, reading):
            right = expected.ends_by - reading.ended
            return f"{entry.time_left:.0f} s left, not {right:.0f}, in {entry}"
    return None


def _wanted_by_zeek(log: Iterable[Row]) -> dict[str, Row]:
    """Return the last row of each shunt that Zeek has requested and still wants."""
    steps = ("requested", "installed", "revoked", "ended", "refused")
    last = {row["shunt_id"]: row for row in log if row["status"] in steps and "shunt_id" in row}
    return {key: row for key, row in last.items() if row["status"] in steps[:2]}
