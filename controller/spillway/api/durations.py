"""Durations, as people write them."""

import re

from spillway.api.values import MAX_SECONDS

_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1, "ms": 0.001}
_TERM = r"(\d+(?:\.\d+)?) *(ms|[dhms]) *"


def parse_duration(value: object) -> float:
    """Read seconds, or terms such as `90s`, `15m`, `1h30m` and `7d`."""
    text = str(value).strip().lower()
    if re.fullmatch(r"\d+(\.\d+)?", text):
        seconds = float(text)
    elif re.fullmatch(f"({_TERM})+", text):
        seconds = sum(float(number) * _UNITS[unit] for number, unit in re.findall(_TERM, text))
    else:
        raise ValueError('expected a duration such as "90s", "15m", "1h30m" or "7d"')
    if not 0 < seconds <= MAX_SECONDS:
        raise ValueError("a duration must be above zero and at most ten years")
    return seconds


def format_duration(seconds: float) -> str:
    """Write a duration to the second, the way `parse_duration` reads it."""
    rest, terms = max(0, round(seconds)), []
    for unit in "dhms":
        count, rest = divmod(rest, int(_UNITS[unit]))
        if count:
            terms.append(f"{count}{unit}")
    return "".join(terms) or "0s"
