"""Adds up what some shunts would take off the firewall and the sensors, and ask of a switch."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from spillway.estimate.database import Database, Totals
from spillway.estimate.load import MINUTE, SECOND, Load, bits_per_second
from spillway.estimate.result import Gain, Outcome, Period, Relief, Switch
from spillway.estimate.transfers import Connection, Service, Thresholds, Transfer

# The flow entries of one shunt, around a bridge with one uplink.
ENTRIES = {"tcp": 4, "udp": 2}
# An install also adds and deletes a guard for each direction.
GUARD_CHANGES = 4
# By default, Zeek may fill one of this many equal parts of the table.
_TABLE_PARTS = 2
_MOST_PERIODS = 120

_OFF_FIREWALL = ("bypass", "mirrored_bypass")
_OFF_SENSORS = ("bypass", "whitelist")
GRANTS = frozenset((*_OFF_FIREWALL, *_OFF_SENSORS))


class Span(NamedTuple):
    """A time during which a transfer has one outcome."""

    start: int
    end: int
    code: str
    policy: str = ""


class GainCounter:
    def __init__(self, limits: Thresholds, file: Path) -> None:
        """The shunts are kept in `file`, since there may be too many for memory."""
        self._limits = limits
        self._outcomes = Counter[tuple[str, str]]()
        self._firewall, self._sensors = Load(), Load()
        self._file = file
        self._lines: list[str] = []
        # The latest shunt, which a further span of the same service may still make longer.
        self._latest: tuple[Service, int, int] | None = None
        file.touch()

    def stay(self, transfer: Transfer, code: str) -> None:
        """Count a transfer that gets no shunt."""
        self._outcomes[code, ""] += sum(each.bytes for each in transfer.connections)

    def add_service(self, transfer: Transfer, spans: Sequence[Span]) -> int:
        """Count a transfer under one shunt, which outlasts it. Return the bytes with a grant."""
        for start, end, code, _ in spans:
            if code in GRANTS:
                end += self._limits.idle_timeout * (end >= transfer.end)
                latest = self._latest
                if latest and latest[0] == transfer.service and _joins(transfer, latest[2], start):
                    start = latest[1]
                elif latest:
                    self._keep_shunt(*latest)
                self._latest = transfer.service, start, end
        return sum(self._add_bytes(each, spans) for each in transfer.connections)

    def add_connection(self, service: Service, each: Connection, spans: Sequence[Span]) -> None:
        """Count a connection with a shunt of its own. A TCP connection's close ends that shunt."""
        for start, end, code, _ in spans:
            if code in GRANTS:
                lingers = service.proto == "udp" and end >= each.end
                self._keep_shunt(service, start, end + self._limits.idle_timeout * lingers)
        self._add_bytes(each, spans)

    def _add_bytes(self, each: Connection, spans: Sequence[Span]) -> int:
        """The spans follow each other up to the connection's end, but may begin after its start."""
        done = granted = 0
        if each.start < spans[0].start:
            done, (_, _, code, policy) = each.bytes_before(spans[0].start), spans[0]
            self._outcomes["before_threshold" if code in GRANTS else code, policy] += done
        for start, end, code, policy in spans:
            size = (each.bytes if end >= each.end else each.bytes_before(end)) - done
            if size <= 0:
                continue
            done += size
            self._outcomes[code, policy] += size
            if code in GRANTS:
                granted += size
                during = max(start, each.start), min(end, each.end)
                if code in _OFF_FIREWALL:
                    self._firewall.add(*during, size)
                if code in _OFF_SENSORS:
                    self._sensors.add(*during, size)
        return granted

    def _keep_shunt(self, service: Service, start: int, end: int) -> None:
        self._lines.append(f"{start},{end},{ENTRIES[service.proto]}\n")
        if len(self._lines) >= 10_000:
            self._flush()

    def _flush(self) -> None:
        with self._file.open("a") as file:
            file.writelines(self._lines)
        self._lines.clear()

    def finish(self, database: Database) -> Gain:
        if self._latest:
            self._keep_shunt(*self._latest)
        self._flush()
        totals = database.totals
        outcomes = sorted(self._outcomes.items(), key=lambda each: (-each[1], each[0]))
        return Gain(
            firewall=self._relief(self._firewall, _OFF_FIREWALL, totals),
            sensors=self._relief(self._sensors, _OFF_SENSORS, totals),
            switch=self._switch(database),
            outcomes=[Outcome(code=c, policy=p, bytes=size) for (c, p), size in outcomes if size],
            over_time=_over_time(totals, self._firewall),
        )

    def _relief(self, load: Load, codes: Sequence[str], totals: Totals) -> Relief:
        size = sum(size for (code, _), size in self._outcomes.items() if code in codes)
        at, peak = load.peak()
        return Relief(
            bytes=size,
            share=size / (totals.bytes.total() or 1),
            peak_bits_per_second=bits_per_second(peak),
            peak_at=at / SECOND if peak else None,
            remaining_peak_bits_per_second=bits_per_second(totals.load.without(load).peak()[1]),
        )

    def _switch(self, database: Database) -> Switch:
        shunts = changes = live = entries = 0
        most_live = most_entries = most_begun = most_changes = 0
        for begun, added, ended, deleted in database.changes_by_second(self._file):
            changed = added + GUARD_CHANGES * begun + deleted
            shunts, changes = shunts + begun, changes + changed
            most_live = max(most_live, live + begun)
            most_entries = max(most_entries, entries + added)
            most_begun, most_changes = max(most_begun, begun), max(most_changes, changed)
            live, entries = live + begun - ended, entries + added - deleted
        seconds = max((database.totals.until - database.totals.since) / SECOND, 1)
        return Switch(
            shunts=shunts,
            peak_shunts=most_live,
            peak_entries=most_entries,
            max_entries=most_entries * _TABLE_PARTS,
            peak_shunts_per_second=most_begun,
            peak_changes_per_second=most_changes,
            mean_changes_per_second=changes / seconds,
        )


def _joins(transfer: Transfer, latest_end: int, start: int) -> bool:
    """Whether a span prolongs the service's latest shunt. Each UDP flow has a shunt of its own."""
    return transfer.service.proto == "tcp" and start <= latest_end


def _over_time(totals: Totals, removed: Load) -> list[Period]:
    first, last = totals.since // MINUTE, (totals.until - 1) // MINUTE
    periods = range(first, last + 1, (last - first) // _MOST_PERIODS + 1)
    rates = totals.load.peaks(periods), totals.load.without(removed).peaks(periods)
    return [
        Period(
            since=minute * 60,
            until=(minute + periods.step) * 60,
            bits_per_second=bits_per_second(whole),
            remaining_bits_per_second=bits_per_second(rest),
        )
        for minute, whole, rest in zip(periods, *rates, strict=True)
    ]
