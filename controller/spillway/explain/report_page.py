"""Write a report as one HTML page that needs no other file, and runs no script."""

from datetime import datetime
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, tostring

from rich.filesize import decimal

from spillway.api.values import printable
from spillway.explain.report import Report
from spillway.explain.report_tables import Table, describe_gaps, summary, tables, zoned

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def report_page(report: Report, limit: int) -> str:
    page = Element("html", lang="en")
    head, body = SubElement(page, "head"), SubElement(page, "body")
    SubElement(head, "meta", charset="utf-8")
    SubElement(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    SubElement(head, "meta", {"http-equiv": "Content-Security-Policy"}, content=_POLICY)
    _add(head, "title", "Spillway report")
    SubElement(head, "style").text = Path(__file__).with_name("report.css").read_text()
    _add(body, "h1", "Spillway report")
    for line in summary(report):
        _add(body, "p", line)
    for line in describe_gaps(report.gaps) + report.notes:
        _add(body, "p", line, {"class": "note"})
    _add(body, "h2", "Around the firewall, over time")
    _add_chart(body, report)
    for table in tables(report):
        _add_table(body, table, limit)
    # Character references keep the page right under any encoding of the output.
    return "<!DOCTYPE html>\n" + tostring(page, method="html").decode()


def _add(
    parent: Element, tag: str, text: object, attributes: dict[str, str] | None = None
) -> Element:
    element = SubElement(parent, tag, attributes or {})
    element.text = printable(str(text))
    return element


def _add_chart(body: Element, report: Report) -> None:
    periods = report.over_time
    since, until = periods[0].since, periods[-1].until
    most = max(period.bytes for period in periods)
    figure = SubElement(body, "figure")
    _add(figure, "div", decimal(most), {"class": "axis"})
    label = "Bytes around the firewall in each period"
    chart = SubElement(figure, "svg", {"aria-label": label}, role="img", width="100%", height="160")

    def add_bar(start: float, end: float, height: float, kind: str, title: str) -> None:
        left, right = (min(max((at - since) / (until - since or 1), 0), 1) for at in (start, end))
        box = {"x": left, "width": right - left, "y": 1 - height, "height": height}
        bar = SubElement(chart, "rect", {name: f"{share:.3%}" for name, share in box.items()})
        bar.set("class", kind)
        _add(bar, "title", f"{zoned(start)} to {zoned(end)}: {title}")

    for gap in report.gaps:
        add_bar(gap.since, gap.until, 1, "gap", "data is missing")
    for period in periods:
        if period.bytes:
            add_bar(period.since, period.until, period.bytes / most, "bar", decimal(period.bytes))
    axis = SubElement(figure, "div", {"class": "axis"})
    for share in (0, 0.5, 1):
        at = datetime.fromtimestamp(since + share * (until - since))
        _add(axis, "span", at.strftime("%a %Y-%m-%d %H:%M"))
    shaded = " Shaded times lack data in Zeek's logs." * bool(report.gaps)
    _add(figure, "figcaption", f"Each shunt's bytes are spread evenly over its life.{shaded}")


def _add_table(body: Element, table: Table, limit: int) -> None:
    _add(body, "h2", table.title)
    if not table.rows:
        _add(body, "p", table.empty)
        return
    element = SubElement(SubElement(body, "div", {"class": "wide"}), "table")
    headings = SubElement(element, "tr")
    for heading in table.headings:
        _add(headings, "th", heading)
    most = max(table.bars, default=0)
    for index, row in enumerate(table.rows[:limit]):
        line = SubElement(element, "tr")
        for heading, cell in zip(table.headings, row, strict=True):
            added = _add(line, "td", cell, {"class": heading})
            if heading == "bytes" and most:
                width = f"width: {table.bars[index] / most:.1%}"
                SubElement(added, "div", {"class": "bar"}, style=width)
    if (more := len(table.rows) - limit) > 0:
        _add(body, "p", f"{more:,} more rows are left out.")
