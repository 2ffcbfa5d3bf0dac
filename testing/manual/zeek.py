"""Describes the Zeek package's exports, from the `##` comments in its `export` blocks.

It relies on the package's layout: one tab before an export, and two before a type's members.
"""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from manual.markdown import code, one_line, paragraphs, table

SCRIPTS = Path(__file__).parents[2] / "zeek-pkg/scripts"


@dataclass(frozen=True)
class Export:
    name: str
    kind: str
    # What follows the name, without the members of a record or an enum.
    declaration: str
    comment: str
    # Each member's declaration and comment.
    members: list[tuple[str, str]]

    @property
    def is_setting(self) -> bool:
        return self.kind == "option" or (self.kind == "const" and "&redef" in self.declaration)


@cache
def _exports() -> list[Export]:
    found = (each for path in SCRIPTS.rglob("*.zeek") for each in _read(path.read_text()))
    return sorted(found, key=lambda each: (each.name.count("::"), each.name.lower()))


def _read(script: str) -> Iterator[Export]:
    module = "".join(re.findall(r"(?m)^module (\S+);", script)[:1])
    for block in re.findall(r"(?ms)^export \{\n(.*?)^\}", script):
        for text, comment in _commented(block, "\t"):
            has_members = text.startswith(("type ", "redef "))
            head, _, body = text.partition("{\n") if has_members else (text, "", "")
            if found := re.match(
                r"(option|const|global|type|redef \w+) (\w+(?:::\w+)*)(.*)", head, re.S
            ):
                kind, name, rest = found.groups()
                members = [(one_line(a).rstrip(";,"), b) for a, b in _commented(body, "\t\t")]
                name = name if kind.startswith("redef") else f"{module}::{name}"
                yield Export(name, kind, one_line(rest).strip(":; "), comment, members)


def _commented(text: str, indent: str) -> Iterator[tuple[str, str]]:
    """Yield each declaration at this indentation, with the comment above it."""
    comments = rf"(?:^{indent}##.*\n)*"
    further_lines = rf"(?:{indent}[\t }}].*\n|\n(?={indent}\t))*"
    pattern = rf"(?m)({comments})^{indent}(\w.*\n{further_lines})"
    for comment, declaration in re.findall(pattern, text):
        plain = re.sub(r"(?m)^\t+##|:zeek:\w+:", "", comment)
        yield declaration, re.sub(r"(?<![\w\"])\*(\w+)\*", r"`\1`", one_line(plain))


def _without_attributes(declaration: str) -> str:
    """Drop the attributes of the declaration itself, and keep those of its parameters."""
    return re.sub(r" &(redef|on_change|\w+_expire)\b.*", "", declaration)


def settings() -> str:
    def default(each: Export) -> str:
        return code(_without_attributes(each.declaration).partition("= ")[2])

    return table(
        ["Name", "Default", "Kind", "Meaning"],
        ((code(e.name), default(e), code(e.kind), e.comment) for e in _exports() if e.is_setting),
    )


def members(name: str) -> str:
    [export] = [each for each in _exports() if each.name == name]
    return _members(export)


def _members(export: Export) -> str:
    rows = []
    for declaration, comment in export.members:
        name, _, rest = declaration.partition(": ")
        # A default that calls a function is the package's own bookkeeping.
        default = re.search(r"&default=([^\s()]+)(?: |$)", rest)
        kind = rest.partition(" &")[0]
        rows.append((code(name), kind and code(kind), code(default[1]) if default else "", comment))
    return table(["Name", "Type", "Default", "Meaning"], rows)


def types(but: Collection[str]) -> str:
    return paragraphs(
        *(
            paragraphs(f"### {each.name}", each.comment, _members(each))
            for each in _exports()
            if each.name not in but and (each.kind == "type" or each.kind == "redef record")
        )
    )


def globals_matching(pattern: str) -> str:
    """Return the events, hooks, functions and variables whose names match."""
    return table(
        ["Name", "Declaration", "Meaning"],
        (
            (code(each.name), code(_without_attributes(each.declaration)), each.comment)
            for each in _exports()
            if each.kind in ("global", "const") and not each.is_setting
            if re.fullmatch(pattern, each.name)
        ),
    )
