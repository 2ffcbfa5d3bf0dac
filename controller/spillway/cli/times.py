"""Times as people type them, in the local time zone."""

import re
import time
from datetime import date, datetime, timedelta
from typing import NamedTuple

from spillway.api.values import parse_duration

_WEEKDAYS = ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"]
_FORMS = 'expected a time such as 24h, yesterday, "last friday", 2031-03-14 or "2031-03-14 09:30"'


class Span(NamedTuple):
    """A day, or a moment, whose two ends are the same."""

    start: float
    end: float


def parse_span(text: str, now: float | None = None) -> Span:
    now = time.time() if now is None else now
    words = " ".join(text.lower().split())
    if words == "now":
        return Span(now, now)
    # A bare number could be a year, a day or seconds.
    if ago := re.fullmatch(r"(\d[\d. dhms]*[dhms])( ago)?", words):
        moment = now - parse_duration(ago[1])
        return Span(moment, moment)
    try:
        return _calendar(words, date.fromtimestamp(now))
    except (ValueError, OverflowError):
        raise ValueError(_FORMS) from None


def format_time(at: float) -> str:
    return datetime.fromtimestamp(at).strftime("%Y-%m-%d %H:%M:%S")


def iso_time(at: float | None) -> str:
    return "" if at is None else datetime.fromtimestamp(at).astimezone().isoformat("T", "seconds")


def _calendar(words: str, today: date) -> Span:
    if timed := re.fullmatch(r"(?:(.+)[ t])?(\d\d?)(:\d\d\S*)", words):
        day = _day(timed[1] or "today", today)
        moment = datetime.fromisoformat(f"{day}T{timed[2]:0>2}{timed[3].upper()}").timestamp()
        return Span(moment, moment)
    # Not every day has 24 hours.
    midnight = datetime.combine(_day(words, today), datetime.min.time())
    return Span(midnight.timestamp(), (midnight + timedelta(days=1)).timestamp())


def _day(words: str, today: date) -> date:
    if words in ("today", "yesterday"):
        return today - timedelta(days=words == "yesterday")
    name = words.removeprefix("last ")
    for number, weekday in enumerate(_WEEKDAYS):
        if len(name) >= 3 and weekday.startswith(name):
            back = (today.weekday() - number) % 7
            return today - timedelta(days=back or (7 if name != words else 0))
    return date.fromisoformat(words)
