"""A domain's traffic, by piece and by sensor group, from the rates of its switch's entries."""

from collections.abc import Iterable
from itertools import chain

from spillway.config.network import Domain
from spillway.core.assignment import Assignment
from spillway.core.default_paths import piece_entries
from spillway.core.entries import Band, Output
from spillway.core.table import Table

# Counters that were read closer together than this share of the interval are too coarse.
_SHORTEST = 0.4


class Meters:
    def __init__(self, domain: Domain, table: Table, assignment: Assignment) -> None:
        self._domain = domain
        self._table = table
        self._shortest = _SHORTEST * domain.balancer.interval
        # Each sensor of a group gets the same copies, so the first stands for it.
        self._groups: dict[Output, str] = {
            domain.sensor_ports(name)[0]: name for name in domain.sensor_groups
        }
        # By the identity of each prefix in `_assignment`: hashing one is slow.
        self._cookies: dict[int, list[int]] = {}
        self._fixed: dict[int, float] = {}
        self._follow(assignment)

    def piece_rates(self, assignment: Assignment) -> list[float | None]:
        """In the order of the pieces. Empty if the switch has not been read since last time."""
        if assignment is not self._assignment:
            self._follow(assignment)
        table, pieces = self._table, self._cookies.values()
        rates = [table.rates.take(cookies, self._shortest) for cookies in pieces]
        if rates.count(None) == len(rates):
            return []
        # What the switch cannot hold has no traffic of its own.
        return [
            0.0 if rate is None and not table.wanted(cookies[0]) else rate
            for rate, cookies in zip(rates, pieces, strict=True)
        ]

    def fixed_rates(self, groups: Iterable[str]) -> dict[str, float]:
        """Copies that no piece accounts for: local and outside traffic, and mirrored bypasses."""
        rates, known, self._fixed = dict.fromkeys(groups, 0.0), self._fixed, {}
        others = {*self._table.rates.cookies(), *known}.difference(chain(*self._cookies.values()))
        for cookie in others:
            wanted = self._table.wanted(cookie)
            if wanted is None or Band.ASSIGNMENT <= wanted.entry.priority < Band.LOCAL:
                continue
            for port in wanted.entry.outputs:
                if (group := self._groups.get(port, "")) in rates:
                    # An entry that was just renewed has no rate, but its traffic has not stopped.
                    rate = self._table.rates.take([cookie], self._shortest)
                    self._fixed[cookie] = known.get(cookie, 0.0) if rate is None else rate
                    rates[group] += self._fixed[cookie]
        return rates

    def _follow(self, assignment: Assignment) -> None:
        self._cookies = {
            id(piece.prefix): self._cookies.get(id(piece.prefix))
            or [entry.cookie for entry in piece_entries(self._domain, piece)]
            for piece in assignment.pieces
        }
        self._assignment = assignment
