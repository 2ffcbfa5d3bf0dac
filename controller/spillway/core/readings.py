"""A domain's traffic, by piece and by sensor group, from the rates of its switch's entries."""

from collections.abc import Iterable

from spillway.api.values import IPNetwork
from spillway.config.network import Domain
from spillway.core.assignment import Assignment, Piece
from spillway.core.default_paths import piece_entries
from spillway.core.entries import Band
from spillway.core.table import Table

# Counters that were read closer together than this share of the interval are too coarse.
_SHORTEST = 0.4


class Meters:
    def __init__(self, domain: Domain, table: Table) -> None:
        self._domain = domain
        self._table = table
        self._shortest = _SHORTEST * domain.balancer.interval
        self._cookies: dict[IPNetwork, list[int]] = {}
        # Each group gets the same copies, so its first sensor stands for it.
        self._groups = {domain.sensor_ports(name)[0]: name for name in domain.sensor_groups}

    def piece_rates(self, assignment: Assignment) -> dict[IPNetwork, float]:
        known, self._cookies, rates = self._cookies, {}, {}
        for piece in assignment.pieces:
            self._cookies[piece.prefix] = cookies = known.get(piece.prefix) or self._of(piece)
            # What the switch cannot hold has no traffic of its own.
            held = cookies if self._table.wanted(cookies[0]) else []
            if (rate := self._table.rates.take(held, self._shortest)) is not None:
                rates[piece.prefix] = rate
        return rates

    def fixed_rates(self, groups: Iterable[str]) -> dict[str, float]:
        """Copies that no piece accounts for: local and outside traffic, and mirrored bypasses."""
        rates = dict.fromkeys(groups, 0.0)
        for cookie in list(self._table.rates.cookies()):
            if (wanted := self._table.wanted(cookie)) is None:
                continue
            entry = wanted.entry
            if not Band.ASSIGNMENT <= entry.priority < Band.LOCAL:
                for group in rates.keys() & map(self._groups.get, entry.outputs):
                    assert group is not None
                    rates[group] += self._table.rates.take([cookie], self._shortest) or 0.0
        return rates

    def _of(self, piece: Piece) -> list[int]:
        return [entry.cookie for entry in piece_entries(self._domain, piece)]
