"""What each member of a cluster passes, by the switch's counters."""

from collections.abc import Collection

from spillway.backends.openflow.default_paths import out_of_firewall
from spillway.backends.openflow.table import Table
from spillway.firewalls.demand import Demand
from spillway.model.topology import DomainConfig

# A switch's counters move in steps of up to half a second.
_SHORTEST = 2.0


class Traffic:
    def __init__(self, domain: DomainConfig, table: Table) -> None:
        assert domain.cluster is not None
        self.rates: dict[str, float] = {}
        self.demand = Demand(domain.cluster)
        self._table = table
        self._cookies = {
            name: [entry.cookie for entry in out_of_firewall(domain, member)]
            for name, member in domain.cluster.members.items()
        }

    def read(self, active: Collection[str], now: float) -> None:
        for name, cookies in self._cookies.items():
            held = [cookie for cookie in cookies if self._table.wanted(cookie)]
            if (rate := self._table.rates.take(held, _SHORTEST)) is not None:
                self.rates[name] = rate
        if self.rates.keys() >= set(active):
            self.demand.observe([self.rates[name] for name in active], now)

    def is_forwarding(self, name: str) -> bool:
        """True until it is known not to be."""
        return self.rates.get(name) != 0
