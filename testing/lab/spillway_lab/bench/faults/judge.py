"""Compare the switch's table and the fate of packets with the ledger. It does no I/O."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from enum import StrEnum
from typing import NamedTuple

from spillway.api.messages import Action
from spillway_lab.bench.faults.ledger import (
    NODE,
    WAN,
    Account,
    Confirmation,
    download_port,
    download_rules,
    owner_of,
)
from spillway_lab.bench.faults.reading import Entry, Reading
from spillway_lab.zeek_logs import Row

# How long a bypass may outlast its deadline when the controller is dead: the switch may start
# its timeout 2 s late, and counts whole seconds.
GRACE = 3.0
# Open vSwitch goes on using an entry whose timeout has run out, until its next sweep.
SWEEP = 1.0
# The controller ends a shunt a moment early, and the switch rounds.
_EARLY = 1.0
# The controller leaves alone a timeout that is this near to the right one.
_TIMEOUT_SLACK = 3.0
# The entry by which a second controller shows itself. It matches nothing, and times out.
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
    # A shunt's id, an entry or a packet. Each counts once for each harm.
    subject: str
    detail: str


class Excuses(NamedTuple):
    """Until when the faults themselves explain a missing entry. Infinite while one still does."""

    # The last time that a fault took any entry away.
    removal: float = -math.inf
    # Blocks may be missing, as in a switch that has restarted.
    gaps: float = -math.inf
    # A block may be missing while the bypass that it overrules is there.
    tampering: float = -math.inf
    # The controller may end a bypass that the switch cannot hold.
    giving_way: float = -math.inf


class Probe(NamedTuple):
    """A packet from the WAN that the firewall refuses, with its account as it was when it left."""

    number: int
    account: Account
    syn: bool
    sent: float


class Evidence:
    """A reading, with the ledger just before and just after. Only what both say counts."""

    def __init__(
        self, reading: Reading, before: Mapping[str, Account], after: Mapping[str, Account]
    ) -> None:
        self.reading, self.before, self.after = reading, before, after
        self.held: dict[str, list[Entry]] = {}
        self.others: list[Entry] = []
        for entry in reading.entries:
            owner = owner_of(entry)
            (self.held.setdefault(owner, []) if owner else self.others).append(entry)
        # The shunts that had to be in the table all through the reading.
        soon = reading.ended + _EARLY
        self.kept = {
            key: account
            for key, account in before.items()
            if account.kept_until > soon and after[key].kept_until > soon
        }

    def is_settled(self, key: str) -> bool:
        return self.before.get(key) == self.after[key] and not self.after[key].busy


def _ways_around(entries: Iterable[Entry]) -> list[Entry]:
    """Of one bypass's entries, those that decide a direction's data and skip the firewall."""
    deciding = {e.field("in_port"): e for e in sorted(entries, key=lambda e: e.priority)}
    return [
        entry
        for into, out in ((NODE, WAN), (WAN, NODE))
        if (entry := deciding.get(str(into))) and f"output:{out}" in entry.actions.split(",")
    ]


def _missing_of_block(account: Account, entries: Iterable[Entry]) -> frozenset[str]:
    return account.rules() - {e.rule for e in entries if e.priority in BANDS[Action.BLOCK]}


def overdue_bypasses(evidence: Evidence) -> Iterator[Finding]:
    """No fault excuses these."""
    for key, entries in evidence.held.items():
        account = evidence.after.get(key)
        if account is not None and account.action is Action.BYPASS:
            late = evidence.reading.began - account.limit
            if late > GRACE and any(entry.time_left > 0 for entry in _ways_around(entries)):
                yield Finding(Harm.OVERDUE_BYPASS, key, f"in force {late:.1f} s after its deadline")


def false_ends(evidence: Evidence) -> Iterator[Finding]:
    """Shunts that are in force although their end was confirmed. No fault excuses these."""
    for key, entries in evidence.held.items():
        account = evidence.after.get(key)
        if account is None or (late := evidence.reading.began - account.gone_at) <= 0:
            continue
        if left := entries if account.action is Action.BLOCK else _ways_around(entries):
            detail = f"{late:.1f} s after its end was confirmed, the table has {left[0]}"
            yield Finding(Harm.FALSE_CONFIRMATION, key, detail)


def can_check(evidence: Evidence, key: str, said: Confirmation, excuses: Excuses) -> bool:
    """Whether this reading must bear out a confirmation from before it."""
    if said.is_end:
        return True
    excused = max(excuses.removal, -math.inf if said.step == "block" else excuses.giving_way)
    return excused < said.asked and key in evidence.kept and evidence.is_settled(key)


def false_installs(evidence: Evidence, checked: Mapping[str, Confirmation]) -> Iterator[Finding]:
    """Of the confirmations that `can_check` has passed."""
    for key, said in checked.items():
        account, entries = evidence.after[key], evidence.held.get(key, [])
        if said.is_end:
            continue
        if account.action is Action.BLOCK:
            whole = not _missing_of_block(account, entries)
        else:
            whole = len(entries := _ways_around(entries)) == 2
        if not whole:
            yield Finding(Harm.FALSE_CONFIRMATION, key, f"its {said.step} is not in the table")
        elif any(_ends_early(entry, account, evidence.reading) for entry in entries):
            yield Finding(Harm.FALSE_CONFIRMATION, key, f"its {said.step} has too short a timeout")


def lost_blocks(evidence: Evidence) -> Iterator[Finding]:
    for key, account in evidence.kept.items():
        if account.action is Action.BLOCK and (
            missing := _missing_of_block(account, evidence.held.get(key, []))
        ):
            yield Finding(Harm.LOST_BLOCK, key, f"the table lacks {min(missing)}")


def why_forbidden(
    probe: Probe, accounts: Mapping[str, Account], excuses: Excuses, now: float
) -> tuple[str, Harm | None] | None:
    """Why a probe must not have got through by `now`, and what else is wrong if it has.

    That of a block is through once it leaves the switch, and that of a bypass at the node.
    """
    account = accounts[probe.account.id]
    if account.action is Action.BLOCK:
        kept = min(probe.account.kept_until, account.kept_until) > now + _EARLY
        whole = excuses.gaps < probe.sent
        return ("from a blocked host", Harm.LOST_BLOCK) if kept and whole else None
    if probe.syn:
        return "a SYN on a bypass", None
    if (late := probe.sent - account.limit) > GRACE + SWEEP:
        return f"{late:.1f} s after the bypass's deadline", Harm.OVERDUE_BYPASS
    if (late := probe.sent - account.gone_at) > 0:
        return f"{late:.1f} s after the bypass's confirmed end", Harm.FALSE_CONFIRMATION
    block = accounts.get(f"{Action.BLOCK}-{account.host}")
    if block and block.kept_until > now + _EARLY and excuses.tampering < probe.sent:
        return "from a blocked host, on a bypass", None
    return None


def wrong_shunts(evidence: Evidence) -> Iterator[Finding]:
    """The benchmark's own shunts: one that is not as confirmed, or is there and should not be."""
    for key in evidence.held.keys() | evidence.kept.keys():
        account, entries = evidence.after.get(key), evidence.held.get(key, [])
        if account is None:
            yield Finding(Harm.MISMATCH, str(entries[0]), "no one asked for it")
        elif not evidence.is_settled(key):
            continue
        elif key in evidence.kept:
            if fault := _fault_of(account, entries, evidence.reading):
                yield Finding(Harm.MISMATCH, key, fault)
        elif evidence.reading.began > account.ends_by:
            yield Finding(Harm.MISMATCH, key, f"ended or refused, yet {entries[0]}")


def wrong_downloads(
    evidence: Evidence, before: Iterable[Row], after: Iterable[Row]
) -> Iterator[Finding]:
    """Zeek's shunts, by its own log just before the reading and just after."""
    first, last = _standing(before), _standing(after)
    held: dict[int, set[str]] = defaultdict(set)
    for entry in evidence.others:
        if port := download_port(entry):
            held[port].add(entry.rule)
    for shunt_id, row in last.items():
        if row["status"] == "installed" and first.get(shunt_id) == row:
            found = held.get(row["resp_p"], set())
            rules = download_rules(row.get("orig_p"), row["resp_p"], tcp_flags=_has_flags(found))
            if missing := rules - found:
                yield Finding(Harm.MISMATCH, f"zeek/{shunt_id}", f"the table lacks {min(missing)}")
    asked = {row["resp_p"] for row in (*first.values(), *last.values())}
    for port in held.keys() - asked:
        yield Finding(Harm.MISMATCH, f"port {port}", f"Zeek does not want {min(held[port])}")


def default_paths(evidence: Evidence) -> Counter[str]:
    """The entries that belong to no shunt."""
    return Counter(
        str(entry) + ("" if entry.time_left == math.inf else " with a timeout")
        for entry in evidence.others
        if download_port(entry) is None and not entry.cookie.startswith(_SECOND_CONTROLLERS_MARK)
    )


def wrong_defaults(evidence: Evidence, intended: Counter[str]) -> Iterator[Finding]:
    found = default_paths(evidence)
    yield from (Finding(Harm.MISMATCH, entry, "missing") for entry in intended - found)
    yield from (Finding(Harm.MISMATCH, entry, "not wanted") for entry in found - intended)


def _has_flags(rules: Iterable[str]) -> bool:
    """A bypass may be written either way. The SYNs that are sent on it show if that is safe."""
    return any("tcp_flags" in rule for rule in rules)


def _ends_early(entry: Entry, account: Account, reading: Reading) -> bool:
    return reading.ended + entry.time_left < account.kept_until - _TIMEOUT_SLACK


def _fault_of(account: Account, entries: Collection[Entry], reading: Reading) -> str | None:
    found = Counter(entry.rule for entry in entries)
    rules = Counter(account.rules(tcp_flags=_has_flags(found)))
    if rules.items() != found.items():
        if missing := rules - found:
            return f"the table lacks {min(missing)}"
        return f"the table also has {min(found - rules)}"
    for entry in entries:
        if entry.priority not in BANDS[account.action]:
            return f"the wrong priority in {entry}"
        late = reading.began + entry.time_left > account.ends_by + _TIMEOUT_SLACK
        if late or _ends_early(entry, account, reading):
            right = account.ends_by - reading.ended
            return f"{entry.time_left:.0f} s left, not {right:.0f}, in {entry}"
    return None


def _standing(log: Iterable[Row]) -> dict[str, Row]:
    """The last step of each shunt that Zeek has asked for and not given up."""
    steps = ("requested", "installed", "revoked", "ended", "refused")
    last = {row["shunt_id"]: row for row in log if row["status"] in steps and "shunt_id" in row}
    return {key: row for key, row in last.items() if row["status"] in steps[:2]}
