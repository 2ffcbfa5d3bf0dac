"""A domain's traffic, by piece and by sensor group, from the rates of its switch's entries."""

from collections.abc import Iterable
from itertools import chain

from spillway.api.values import IPNetwork
from spillway.config.network import Domain
from spillway.core.assignment import Assignment
from spillway.core.default_paths import piece_entries
from spillway.core.entries import Band
from spillway.core.table import Table

# Counters that were read closer together than this share of the interval are too coarse.
_SHORTEST = 0.4


class Meters:
    def __init__(self, domain: Domain, table: Table, assignment: Assignment) -> None:
        self._domain = domain
        self._table = table
        self._shortest = _SHORTEST * domain.balancer.interval
        # Each group gets the same copies, so its first sensor stands for it.
        self._groups = {domain.sensor_ports(name)[0]: name for name in domain.sensor_groups}
        self._cookies: dict[IPNetwork, list[int]] = {}
        self._fixed: dict[int, float] = {}
        self._follow(assignment)

    def piece_rates(self, assignment: Assignment) -> dict[IPNetwork, float]:
        if assignment is not self._assignment:
            self._follow(assignment)
        table, rates = self._table, {}
        for prefix, cookies in self._cookies.items():
            if (rate := table.rates.take(cookies, self._shortest)) is not None:
                rates[prefix] = rate
            elif not table.wanted(cookies[0]):
                # What the switch cannot hold has no traffic of its own.
                rates[prefix] = 0.0
        return rates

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
        self._assignment, known = assignment, self._cookies
        self._cookies = {
            piece.prefix: known.get(piece.prefix)
            or [entry.cookie for entry in piece_entries(self._domain, piece)]
            for piece in assignment.pieces
        }
