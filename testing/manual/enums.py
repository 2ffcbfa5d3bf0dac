"""Describes the members of an enum, from the docstring under each."""

import ast
import inspect
from collections.abc import Mapping
from enum import StrEnum
from itertools import pairwise
from typing import Any

from manual.markdown import code, table


def describe(enum: type[StrEnum], heading: str, statuses: Mapping[Any, int] | None = None) -> str:
    meanings = _docstrings(enum)
    return table(
        [heading, "HTTP status", "Meaning"],
        ((code(m), str(statuses[m]) if statuses else "", meanings[m.name]) for m in enum),
    )


def _docstrings(enum: type[StrEnum]) -> dict[str, str]:
    """Python discards these docstrings, so they are read from the source."""
    [definition] = ast.parse(inspect.getsource(enum)).body
    assert isinstance(definition, ast.ClassDef)
    return {
        ast.unparse(member.targets[0]): str(ast.literal_eval(after.value))
        for member, after in pairwise(definition.body)
        if isinstance(member, ast.Assign) and isinstance(after, ast.Expr)
    }
