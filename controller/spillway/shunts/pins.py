"""The hosts whose move to another sensor would end a watched shunt."""

from collections import Counter, defaultdict
from collections.abc import Collection

from spillway.api.messages import Flow
from spillway.api.values import IPAddress
from spillway.model.shunt import ends_of
from spillway.shunts.live import ActiveShunt


class Pins:
    """Counted as shunts come and go, so that a round of balancing need not visit them all."""

    def __init__(self) -> None:
        self._counts: defaultdict[str, Counter[IPAddress]] = defaultdict(Counter)

    def of_domain(self, name: str) -> Collection[IPAddress]:
        return self._counts[name].keys()

    def add(self, live: ActiveShunt) -> None:
        for host in _hosts(live):
            self._counts[live.shunt.domain][host] += 1

    def remove(self, live: ActiveShunt) -> None:
        counts = self._counts[live.shunt.domain]
        for host in _hosts(live):
            counts[host] -= 1
            if not counts[host]:
                del counts[host]


def _hosts(live: ActiveShunt) -> list[IPAddress]:
    watched, match = live.shunt.watched_hosts, live.shunt.request.match
    if watched and isinstance(match, Flow):
        return [*watched, ends_of(match, live.domain)[0].host]
    return []
