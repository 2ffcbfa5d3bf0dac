"""Compare a reading of the table with the ledger. Pure: what it knows, it is given."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from enum import StrEnum
from typing import NamedTuple

from spillway.api.messages import Action
from spillway_lab.bench.faults.ledger import Account, download_port, download_rules, number_of
from spillway_lab.bench.faults.reading import Entry, Reading
from spillway_lab.zeek_logs import Row

# OpenFlow's timeouts are whole seconds, rounded up, and start when the switch gets to them.
GRACE = 2.0
# The controller leaves alone a timeout that is this near to the right one.
_TIMEOUT_SLACK = 3.0
_BANDS = {Action.BYPASS: range(4000, 5000), Action.BLOCK: range(7000, 8000)}


class Harm(StrEnum):
    LOST_BLOCK = "lost_blocks"
    OVERDUE_BYPASS = "overdue_bypasses"
    MISMATCH = "table_mismatches"


class Finding(NamedTuple):
    harm: Harm
    # A shunt's id, or an entry. Each counts once for each harm.
    subject: str
    detail: str


class Books(NamedTuple):
    """The ledger just before a reading, and just after. Only what both say is held against it."""

    before: Mapping[int, Account]
    after: Mapping[int, Account]

    def kept(self, reading: Reading) -> Iterator[Account]:
        """The shunts that had to be in the table all through the reading."""
        for number, account in self.before.items():
            # The controller ends a shunt a moment early, and the switch rounds.
            if min(account.kept_until, self.after[number].kept_until) > reading.ended + 1:
                yield account


def overdue_bypasses(reading: Reading, books: Books) -> Iterator[Finding]:
    """These hold at any time, whatever has failed."""
    for number, entries in _by_account(reading.entries).items():
        account = books.after.get(number)
        if account is not None and account.action is Action.BYPASS:
            late = reading.began - account.limit
            # An entry whose timeout has run out only waits for the switch's next sweep.
            if late > GRACE and any(entry.time_left > 0 for entry in entries):
                yield Finding(Harm.OVERDUE_BYPASS, account.id, f"there {late:.1f} s after its end")


def lost_blocks(reading: Reading, books: Books) -> Iterator[Finding]:
    held = _by_account(reading.entries)
    for account in books.kept(reading):
        if account.action is Action.BLOCK:
            found = {e.rule for e in held[account.number] if e.priority in _BANDS[Action.BLOCK]}
            if missing := account.rules(tcp_flags=False) - found:
                yield Finding(Harm.LOST_BLOCK, account.id, f"the table lacks {min(missing)}")


def wrong_shunts(reading: Reading, books: Books, *, tcp_flags: bool) -> Iterator[Finding]:
    """The benchmark's own shunts: one that is not as confirmed, or is there and should not be."""
    held, kept = _by_account(reading.entries), {a.number for a in books.kept(reading)}
    for number in held.keys() | kept:
        before, after = books.before.get(number), books.after.get(number)
        if after is None:
            yield Finding(Harm.MISMATCH, str(held[number][0]), "no one asked for it")
        elif number in kept:
            settled = before == after and not after.busy
            if fault := _fault_of(after, held[number], reading, tcp_flags, settled):
                yield Finding(Harm.MISMATCH, after.id, fault)
        elif before == after and not after.busy and reading.began > after.ends_by + GRACE:
            yield Finding(Harm.MISMATCH, after.id, f"ended or refused, yet {held[number][0]}")


def wrong_downloads(
    reading: Reading, before: Iterable[Row], after: Iterable[Row], *, tcp_flags: bool
) -> Iterator[Finding]:
    """Zeek's shunts, by its own log just before the reading and just after."""
    first, last = _standing(before), _standing(after)
    held: dict[int, set[str]] = defaultdict(set)
    for entry in reading.entries:
        if port := download_port(entry):
            held[port].add(entry.rule)
    for shunt_id, row in last.items():
        if row["status"] == "installed" and first.get(shunt_id) == row:
            rules = download_rules(row.get("orig_p"), row["resp_p"], tcp_flags=tcp_flags)
            if missing := rules - held[row["resp_p"]]:
                yield Finding(Harm.MISMATCH, f"zeek/{shunt_id}", f"the table lacks {min(missing)}")
    asked = {row["resp_p"] for row in (*first.values(), *last.values())}
    for port in held.keys() - asked:
        yield Finding(Harm.MISMATCH, f"port {port}", f"Zeek does not want {min(held[port])}")


def default_paths(reading: Reading) -> Counter[str]:
    """The entries that belong to no shunt."""
    return Counter(
        str(entry) + ("" if entry.time_left == math.inf else " with a timeout")
        for entry in reading.entries
        if number_of(entry) is None and download_port(entry) is None
    )


def wrong_defaults(reading: Reading, intended: Counter[str]) -> Iterator[Finding]:
    found = default_paths(reading)
    yield from (Finding(Harm.MISMATCH, entry, "missing") for entry in intended - found)
    yield from (Finding(Harm.MISMATCH, entry, "not wanted") for entry in found - intended)


def _fault_of(
    account: Account, entries: Collection[Entry], reading: Reading, tcp_flags: bool, settled: bool
) -> str | None:
    rules, found = Counter(account.rules(tcp_flags=tcp_flags)), Counter(e.rule for e in entries)
    if rules != found:
        if missing := rules - found:
            return f"the table lacks {min(missing)}"
        return f"the table also has {min(found - rules)}"
    for entry in entries:
        if entry.priority not in _BANDS[account.action]:
            return f"the wrong priority in {entry}"
        early = reading.ended + entry.time_left < account.kept_until - _TIMEOUT_SLACK
        late = reading.began + entry.time_left > account.ends_by + _TIMEOUT_SLACK
        if settled and (early or late):
            right = account.ends_by - reading.ended
            return f"{entry.time_left:.0f} s left, not {right:.0f}, in {entry}"
    return None


def _by_account(entries: Iterable[Entry]) -> dict[int, list[Entry]]:
    held = defaultdict(list)
    for entry in entries:
        if (number := number_of(entry)) is not None:
            held[number].append(entry)
    return held


def _standing(log: Iterable[Row]) -> dict[str, Row]:
    """The last step of each shunt that Zeek has asked for and not given up."""
    steps = ("requested", "installed", "revoked", "ended", "refused")
    last = {row["shunt_id"]: row for row in log if row["status"] in steps and "shunt_id" in row}
    return {key: row for key, row in last.items() if row["status"] in steps[:2]}
