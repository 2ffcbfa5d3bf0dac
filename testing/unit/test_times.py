"""Times as people type them."""

import time
from datetime import datetime

import pytest

from spillway.cli.times import parse_coming, parse_span

# Five days after the clocks went forward.
FRIDAY_NOON = "2031-03-14T12:00-05:00"


@pytest.fixture(autouse=True)
def in_chicago():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "CST6CDT,M3.2.0,M11.1.0")
        time.tzset()
        yield
    time.tzset()


def at(text):
    return datetime.fromisoformat(text).timestamp()


@pytest.mark.parametrize(
    ("text", "start", "hours"),
    [
        ("now", FRIDAY_NOON, 0),
        ("24h", "2031-03-13T12:00-05:00", 0),
        ("1h 30m ago", "2031-03-14T10:30-05:00", 0),
        ("today", "2031-03-14T00:00-05:00", 24),
        ("Friday", "2031-03-14T00:00-05:00", 24),
        ("last  friday", "2031-03-07T00:00-06:00", 24),
        ("last thu", "2031-03-13T00:00-05:00", 24),
        ("sat", "2031-03-08T00:00-06:00", 24),
        ("sunday", "2031-03-09T00:00-06:00", 23),
        ("yesterday 9:30", "2031-03-13T09:30-05:00", 0),
        ("sat 09:30", "2031-03-08T09:30-06:00", 0),
        ("08:15", "2031-03-14T08:15-05:00", 0),
        ("2031-01-02", "2031-01-02T00:00-06:00", 24),
        ("2031-01-02 03:04:05", "2031-01-02T03:04:05-06:00", 0),
        ("2031-01-02T03:04:05Z", "2031-01-02T03:04:05+00:00", 0),
        ("2031-01-02T03:04:05+01:00", "2031-01-02T02:04:05+00:00", 0),
    ],
)
def test_what_is_meant(text, start, hours):
    assert parse_span(text, at(FRIDAY_NOON)) == (at(start), at(start) + 3600 * hours)


@pytest.mark.parametrize(
    "text", ["", "24", "s", "next friday", "3/4/2031", "2031-02-30", "25:00", "9999-12-31", "0h"]
)
def test_what_is_unclear_is_refused(text):
    with pytest.raises(ValueError, match=r"expected a time|duration"):
        parse_span(text, at(FRIDAY_NOON))


@pytest.mark.parametrize(
    ("text", "moment"),
    [
        ("Friday at 03:00", "2031-03-21T03:00-05:00"),
        ("next fri 13:00", "2031-03-14T13:00-05:00"),
        ("monday 3:00", "2031-03-17T03:00-05:00"),
        ("03:00", "2031-03-15T03:00-05:00"),
        ("tomorrow 03:00", "2031-03-15T03:00-05:00"),
        ("last friday 03:00", "2031-03-07T03:00-06:00"),
        ("2031-01-01 03:00", "2031-01-01T03:00-06:00"),
        ("now", FRIDAY_NOON),
    ],
)
def test_a_weekday_is_the_next_one_for_a_transfer_to_come(text, moment):
    assert parse_coming(text, at(FRIDAY_NOON)) == at(moment)
