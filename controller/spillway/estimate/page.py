"""Write an estimate as one HTML page that needs no other file, and runs no script."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement

from spillway.estimate.result import Estimate, Period
from spillway.estimate.tables import NO_POLICY, bit_rate, sections, summary, tables, warnings
from spillway.explain.report_page import Bar, add_chart, add_table, add_text, new_page, page_text


def estimate_page(found: Estimate) -> str:
    page, body = new_page("Spillway estimate")
    for line in summary(found):
        add_text(body, "p", line)
    for line in warnings(found):
        add_text(body, "p", line, {"class": "note"})
    for section in sections(found):
        add_text(body, "h2", section.title)
        for line in section.lines:
            add_text(body, "p", line)
        _add_load(body, section.gain.over_time)
        add_table(body, section.outcomes, len(section.outcomes.rows), "h3")
    for table in tables(found):
        add_table(body, table, len(table.rows))
    add_text(body, "h2", "Starting policy")
    SubElement(body, "pre").text = found.starting_policy or NO_POLICY
    return page_text(page)


def _add_load(body: Element, periods: Sequence[Period]) -> None:
    most = max(period.bits_per_second for period in periods)
    bars = [
        Bar(period.since, period.until, rate / most, kind, f"{bit_rate(rate)} {when}")
        for period in periods
        for rate, kind, when in (
            (period.bits_per_second, "whole", "as logged"),
            (period.remaining_bits_per_second, "bar", "with the shunts"),
        )
        if rate
    ]
    label = "The firewall's load in the busiest minute of each period"
    figure = add_chart(body, label, bit_rate(most), periods[0].since, periods[-1].until, bars)
    add_text(figure, "figcaption", f"{label}. Grey is as logged, and blue is what would remain.")
