"""Write a report as one HTML page that needs no other file, and runs no script."""

from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

from rich.filesize import decimal

from spillway.api.values import printable
from spillway.explain.report import Report
from spillway.explain.report_tables import Table, describe_gaps, summary, tables, zoned

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


class Bar(NamedTuple):
    since: float
    until: float
    # This is a share of the chart's height.
    height: float
    # This is a class of report.css.
    kind: str
    title: str


def report_page(report: Report, limit: int) -> str:
    page, body = new_page("Spillway report")
    for line in summary(report):
        add_text(body, "p", line)
    for line in describe_gaps(report.gaps) + report.notes:
        add_text(body, "p", line, {"class": "note"})
    add_text(body, "h2", "Around the firewall, over time")
    _add_chart(body, report)
    for table in tables(report):
        add_table(body, table, limit)
    return page_text(page)


def new_page(title: str) -> tuple[Element, Element]:
    """Return a page that has only its heading, and the page's body."""
    page = Element("html", lang="en")
    head, body = SubElement(page, "head"), SubElement(page, "body")
    SubElement(head, "meta", charset="utf-8")
    SubElement(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    SubElement(head, "meta", {"http-equiv": "Content-Security-Policy"}, content=_POLICY)
    add_text(head, "title", title)
    SubElement(head, "style").text = Path(__file__).with_name("report.css").read_text()
    add_text(body, "h1", title)
    return page, body


def page_text(page: Element) -> str:
    # Character references keep the page right under any encoding of the output.
    return "<!DOCTYPE html>\n" + tostring(page, method="html").decode()


def add_text(
    parent: Element, tag: str, text: object, attributes: dict[str, str] | None = None
) -> Element:
    element = SubElement(parent, tag, attributes or {})
    element.text = printable(str(text))
    return element


def _add_chart(body: Element, report: Report) -> None:
    periods = report.over_time
    most = max(period.bytes for period in periods)
    bars = [Bar(gap.since, gap.until, 1, "gap", "data is missing") for gap in report.gaps]
    bars += [
        Bar(period.since, period.until, period.bytes / most, "bar", decimal(period.bytes))
        for period in periods
        if period.bytes
    ]
    label = "Bytes around the firewall in each period"
    figure = add_chart(body, label, decimal(most), periods[0].since, periods[-1].until, bars)
    shaded = " Shaded times lack data in Zeek's logs." * bool(report.gaps)
    add_text(figure, "figcaption", f"Each shunt's bytes are spread evenly over its life.{shaded}")


def add_chart(
    body: Element, label: str, top: str, since: float, until: float, bars: Iterable[Bar]
) -> Element:
    """Add a chart over time, and return its figure. `top` names the full height."""
    figure = SubElement(body, "figure")
    add_text(figure, "div", top, {"class": "axis"})
    chart = SubElement(figure, "svg", {"aria-label": label}, role="img", width="100%", height="160")
    for start, end, height, kind, title in bars:
        left, right = (min(max((at - since) / (until - since or 1), 0), 1) for at in (start, end))
        box = {"x": left, "width": right - left, "y": 1 - height, "height": height}
        bar = SubElement(chart, "rect", {name: f"{share:.3%}" for name, share in box.items()})
        bar.set("class", kind)
        add_text(bar, "title", f"{zoned(start)} to {zoned(end)}: {title}")
    axis = SubElement(figure, "div", {"class": "axis"})
    for share in (0, 0.5, 1):
        at = datetime.fromtimestamp(since + share * (until - since))
        add_text(axis, "span", at.strftime("%a %Y-%m-%d %H:%M"))
    return figure


def add_table(body: Element, table: Table, limit: int, title_tag: str = "h2") -> None:
    add_text(body, title_tag, table.title)
    if not table.rows:
        add_text(body, "p", table.empty)
        return
    element = SubElement(SubElement(body, "div", {"class": "wide"}), "table")
    headings = SubElement(element, "tr")
    for heading in table.headings:
        add_text(headings, "th", heading)
    most = max(table.bars, default=0)
    for index, row in enumerate(table.rows[:limit]):
        line = SubElement(element, "tr")
        for heading, cell in zip(table.headings, row, strict=True):
            added = add_text(line, "td", cell, {"class": heading})
            if heading == "bytes" and most:
                width = f"width: {table.bars[index] / most:.1%}"
                SubElement(added, "div", {"class": "bar"}, style=width)
    if (more := len(table.rows) - limit) > 0:
        add_text(body, "p", f"{more:,} more rows are left out.")
