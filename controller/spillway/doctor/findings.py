"""What the doctor says of one link."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    state: Literal["ok", "broken", "unknown"]
    detail: str
    # What mends a broken link, or what would let the doctor see an unknown one.
    remedy: str = ""


def ok(detail: str, next_step: str = "") -> Finding:
    return Finding("ok", detail, next_step)


def broken(detail: str, remedy: str) -> Finding:
    return Finding("broken", detail, remedy)


def unknown(detail: str, remedy: str = "") -> Finding:
    return Finding("unknown", detail, remedy)


class CannotLook(Exception):
    """A check lacks a fact, so its link is unknown. The arguments are those of `unknown`."""
