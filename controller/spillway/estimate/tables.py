"""Lay an estimate out as sentences and tables, which its text and its page both show."""

import string
from collections.abc import Iterator
from typing import NamedTuple

from rich.filesize import decimal

from spillway.estimate.result import Estimate, Gain, Relief
from spillway.explain.report_tables import Table, zoned
from spillway.model.units import format_rate

_OUTCOMES = {
    "bypass": "bypassed",
    "mirrored_bypass": "bypassed, and copied to the sensors",
    "whitelist": "whitelisted: skips only the sensors",
    "block": "blocked",
    "inspect": "kept under inspection",
    "before_threshold": "stays: sent before the threshold is passed",
    "unrecognised": "stays: too slow or too small to pass the threshold",
    "not_crossing": "stays: does not cross the border",
    "other_hosts": "stays: no policy names both hosts",
    "unknown": "unknown: depends on what conn.log does not have",
    "disabled": "stays: the policy is switched off",
    "hook": "stays: the policy only observes, or the site's hook vetoes it",
    "intel": "stays: intelligence names a host",
    "distrusted": "stays: the site distrusts a host",
    "list": "stays: one of the policy's lists could not be read",
    "no_policy": "stays: no policy grants a shunt",
}
NO_POLICY = "There is none, since no listed pair of hosts would have had a bypass."


class Section(NamedTuple):
    title: str
    lines: list[str]
    outcomes: Table
    gain: Gain


def summary(found: Estimate) -> list[str]:
    large, settings = found.large, found.settings
    return [
        f"From {zoned(found.since)} to {zoned(found.until)}",
        f"All traffic: {decimal(found.bytes)} in {_count(found.connections, 'connection')}, from "
        f"{_count(found.input.files, 'file')}. Its busiest minute averages "
        f"{bit_rate(found.peak_bits_per_second)}.",
        f"Large transfers: {large.share:.1%} of the bytes. That is {decimal(large.bytes)} in "
        f"{_count(large.transfers, 'transfer')} of {_count(large.connections, 'connection')}.",
        f"A large transfer is a connection of {decimal(settings.threshold_bytes)} or more, or "
        f"connections to one service that carry as much within {settings.threshold_time:g} s.",
    ]


def warnings(found: Estimate) -> list[str]:
    read = found.input
    damaged = [f"Skipped {_count(read.damaged_lines, 'damaged line')}."] * bool(read.damaged_lines)
    return [*damaged, *(each.describe() for each in read.damage), *read.problems, *found.notes]


def sections(found: Estimate) -> Iterator[Section]:
    yield _section("If every large transfer were approved", found.possible, found)
    if policy := found.policy:
        section = _section("Under the site's policy", policy.as_written, found)
        section.lines.extend(
            f"conn.log cannot answer these conditions of {name}: {', '.join(conditions)}."
            for name, conditions in policy.unanswerable.items()
        )
        if not policy.unanswerable:
            section.lines.append("conn.log can answer every condition of the policy.")
        yield section
        if policy.switched_on:
            section = _section("With all of its policies turned on", policy.switched_on, found)
            section.lines.insert(0, f"Off or only observing now: {', '.join(policy.switched_off)}")
            yield section


def _section(title: str, gain: Gain, found: Estimate) -> Section:
    switch = gain.switch
    lines = ["Nothing would leave the firewall or the sensors."]
    if switch.shunts:
        if gain.firewall == gain.sensors:
            lines = [_relief("the firewall and the sensors", gain.firewall, found)]
        else:
            lines = [
                _relief("the firewall", gain.firewall, found),
                _relief("the sensors", gain.sensors, found),
            ]
        lines += [
            f"Switch table: {switch.peak_entries:,} entries at the peak, for "
            f"{_count(switch.peak_shunts, 'shunt')}. That takes a max_entries of at least "
            f"{switch.max_entries:,}.",
            f"Switch changes: {switch.peak_changes_per_second:,} entries a second at the peak, and "
            f"{switch.mean_changes_per_second:,.2f} on average. Shunts: {switch.shunts:,} in all, "
            f"and at most {switch.peak_shunts_per_second:,} new in one second.",
        ]
    named = any(each.policy for each in gain.outcomes)
    rows = [
        (
            _OUTCOMES.get(each.code, f"stays: the condition {each.code} is not met"),
            *[each.policy or "-"] * named,
            *_size(each.bytes, found),
        )
        for each in gain.outcomes
    ]
    headings = ["outcome", *["policy"] * named, "bytes", "share"]
    bars = [each.bytes for each in gain.outcomes]
    return Section(
        title, lines, Table("The large transfers' bytes", headings, rows, bars=bars), gain
    )


def _relief(what: str, relief: Relief, found: Estimate) -> str:
    if relief.peak_at is None:
        return f"Off {what}: nothing."
    return (
        f"Off {what}: {decimal(relief.bytes)}, or {relief.share:.1%} of the bytes, with a peak of "
        f"{bit_rate(relief.peak_bits_per_second)} on {zoned(relief.peak_at)}. The peak load "
        f"goes from {bit_rate(found.peak_bits_per_second)} to "
        f"{bit_rate(relief.remaining_peak_bits_per_second)}."
    )


def tables(found: Estimate) -> list[Table]:
    sizes = [each for each in found.sizes if each.connections]
    return [
        Table(
            "Pairs of hosts" + _part(len(found.pairs), found.more_pairs),
            ["client", "server", "local", "ports", "protocols", "transfers", "bytes", "share"],
            [
                (
                    *(each.client, each.server, each.local, ",".join(each.ports)),
                    *(",".join(each.protocols) or "-", f"{each.transfers:,}"),
                    *_size(each.bytes, found),
                )
                for each in found.pairs
            ],
            bars=[each.bytes for each in found.pairs],
        ),
        Table(
            "Services" + _part(len(found.services), found.more_services),
            ["port", "protocols", "pairs", "transfers", "bytes", "share"],
            [
                (
                    *(f"{each.port}/{each.proto}", ",".join(each.protocols) or "-"),
                    *(f"{each.pairs:,}", f"{each.transfers:,}", *_size(each.bytes, found)),
                )
                for each in found.services
            ],
            bars=[each.bytes for each in found.services],
        ),
        Table(
            "All connections, by size",
            ["from", "connections", "bytes", "share"],
            [
                (decimal(e.least_bytes, precision=0), f"{e.connections:,}", *_size(e.bytes, found))
                for e in sizes
            ],
            bars=[each.bytes for each in sizes],
        ),
    ]


def bit_rate(rate: int) -> str:
    number = (written := format_rate(rate)).rstrip(string.ascii_letters)
    return f"{number} {written.removeprefix(number).replace('K', 'k')}b/s"


def _size(size: int, found: Estimate) -> tuple[str, str]:
    return decimal(size), f"{size / (found.bytes or 1):.1%}"


def _part(shown: int, more: int) -> str:
    return f": the largest {shown:,} of {shown + more:,}" if more else ""


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
