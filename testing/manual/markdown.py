"""Writes Markdown."""

import re
from collections.abc import Iterable, Sequence


def one_line(text: str | None) -> str:
    return " ".join((text or "").split())


def code(text: object) -> str:
    return f"`{text}`"


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a table, without any column that is empty in every row."""
    cells = [[one_line(cell).replace("|", r"\|") for cell in row] for row in rows]
    used = [n for n in range(len(headings)) if any(row[n] for row in cells)]
    if not used:
        return ""
    head, *body = ("| " + " | ".join(row[n] for n in used) + " |" for row in [headings, *cells])
    return "\n".join([head, "|" + "---|" * len(used), *body])


def paragraphs(*parts: str) -> str:
    return "\n\n".join(part for part in parts if part)


def anchor(heading: str) -> str:
    """Return the fragment that links to a heading, as GitHub makes it."""
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
