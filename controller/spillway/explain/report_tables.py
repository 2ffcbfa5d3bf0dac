"""Lay a report out as tables, which its text and its page both show."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime

from rich.filesize import decimal

from spillway.explain.coverage import Gap
from spillway.explain.report import Report, Total

_MOST_GAPS = 5


@dataclass(frozen=True)
class Table:
    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[object]]
    # What to say if there are no rows.
    empty: str = "None."
    # The size of each row's bar, in a table that is also a chart.
    bars: Sequence[int] = ()


def zoned(at: float) -> str:
    return datetime.fromtimestamp(at).astimezone().strftime("%a %Y-%m-%d %H:%M:%S %Z")


def describe_gaps(gaps: Sequence[Gap]) -> list[str]:
    """Describe the longest gaps, in the order of their times."""
    longest = sorted(gaps, key=lambda gap: gap.since - gap.until)[:_MOST_GAPS]
    lines = [
        f"Zeek's logs have no data from {zoned(gap.since)} to {zoned(gap.until)}."
        if gap.missing_rows is None
        else f"spillway.log lacks {gap.missing_rows} of its rows from {zoned(gap.since)} "
        f"to {zoned(gap.until)}."
        for gap in sorted(longest, key=lambda gap: gap.since)
    ]
    more = len(gaps) - len(longest)
    return lines + [f"Shorter gaps, which --json lists: {more}."] * (more > 0)


def summary(report: Report) -> list[str]:
    counts = ", ".join(f"{n:,} {name.replace('_', ' ')}" for name, n in report.transfers.items())
    around = f"{'' if report.bytes_complete else 'at least '}{decimal(report.bytes)}"
    whitelisted = report.whitelisted_bytes
    return [
        f"From {zoned(report.since)} to {zoned(report.until)}",
        f"Around the firewall: {around}",
        *[f"Around the sensors only: {decimal(whitelisted)}"] * bool(whitelisted),
        f"Transfers: {counts}",
    ]


def tables(report: Report) -> list[Table]:
    misses = report.largest_misses
    bypassed = {"policy": report.by_policy, "peer": report.by_peer, "user": report.by_user}
    whitelisted = {"policy": report.whitelisted_by_policy, "peer": report.whitelisted_by_peer}
    only_whitelists = report.whitelisted_by_policy and not report.by_policy
    return [
        *(_totals("the firewall", *each) for each in bypassed.items() if not only_whitelists),
        *(_totals("the sensors only", *each) for each in whitelisted.items() if each[1]),
        Table(
            "Largest transfers that missed",
            ["time", "bytes", "connection", "user", "path", "policy", "reason"],
            [
                (
                    _minute(m.at),
                    "unknown" if m.bytes is None else decimal(m.bytes),
                    m.connection,
                    m.user,
                    m.path + (f" and {m.files - 1} more" if m.files > 1 else ""),
                    m.policy,
                    m.reason,
                )
                for m in misses
            ],
            bars=[miss.bytes or 0 for miss in misses],
        ),
        Table(
            "Revokes",
            ["time", "by", "connection", "user", "path", "policy", "reason"],
            [
                (_minute(r.at), r.by, r.connection, r.user, r.path, r.policy, r.reason)
                for r in report.revokes
            ],
        ),
        Table(
            "Holds",
            ["time", "by", "event", "detail"],
            [(_minute(h.at), h.by or "-", h.event, h.detail) for h in report.holds or ()],
            empty="Unknown without the controller's audit trail."
            if report.holds is None
            else "None.",
        ),
        Table(
            "Policies that never matched" + ", as far as there is data" * bool(report.gaps),
            ["policy", "near misses"],
            [(each.policy, each.near_misses) for each in report.never_matched],
        ),
    ]


def _totals(skipped: str, kind: str, totals: Iterable[Total]) -> Table:
    rows = [(each.name or "(unknown)", decimal(each.bytes), each.transfers) for each in totals]
    bars = [each.bytes for each in totals]
    return Table(f"Around {skipped}, by {kind}", [kind, "bytes", "transfers"], rows, bars=bars)


def _minute(at: float) -> str:
    return datetime.fromtimestamp(at).strftime("%Y-%m-%d %H:%M")
