"""The entries by which controllers that share a switch learn of each other.

No packet reaches them. The low 48 bits of each cookie are the id of the controller that wrote it.
"""

from ipaddress import ip_network

from spillway.backends.openflow.entries import (
    COOKIE_MARK_MASK,
    UNREACHED,
    Entry,
    Match,
    with_cookie,
)

_OWNER, _WAITING = 0x5352 << 48, 0x5353 << 48
# The bits that the cookies of both kinds share.
MARKER_MASK = 0xFFFE << 48
_MATCH = Match(None, dst=ip_network("240.0.0.2/32"))


def owner_marker(controller: int) -> Entry:
    """Says that the table is this controller's. Another's marker would take the same place."""
    return with_cookie(Entry(UNREACHED, _MATCH, ()), _OWNER | controller)


def waiting_marker(controller: int) -> Entry:
    """Says that this controller is connected too, and leaves the table to its owner."""
    return with_cookie(Entry(UNREACHED + 1, _MATCH, ()), _WAITING | controller)


def is_marker(cookie: int) -> bool:
    return cookie & MARKER_MASK == _OWNER


def owner_in(cookies: list[int]) -> int | None:
    return _controller(cookies, _OWNER)


def waiting_in(cookies: list[int]) -> int | None:
    return _controller(cookies, _WAITING)


def _controller(cookies: list[int], kind: int) -> int | None:
    return next((c & ~COOKIE_MARK_MASK for c in cookies if c & COOKIE_MARK_MASK == kind), None)
