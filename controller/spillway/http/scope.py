"""Cuts an answer down to the domains of the token that asks."""

from spillway.api.holds import HoldView
from spillway.api.messages import Outcome
from spillway.api.status import Status
from spillway.config.schema import Config

_WITHHELD = "a token with every domain can read why"


class Scope:
    """What one token may read."""

    def __init__(self, config: Config, name: str) -> None:
        self._config = config
        self._client = config.clients[name]
        self.domains = config.domains_of(self._client)
        self.is_whole = len(self.domains) == len(config.domains)

    @property
    def switches(self) -> list[str]:
        used = {domain.switch for domain in self.domains.values()}
        return [name for name in self._config.switches if name in used or self.is_whole]

    def has_all_of_switch(self, switch: str) -> bool:
        return self._config.domains_on(switch).keys() <= self.domains.keys()

    def has_all_of_client(self, name: str) -> bool:
        other = self._config.clients.get(name)
        return other is not None and self._config.domains_of(other).keys() <= self.domains.keys()

    def hidden_ports(self, switch: str) -> set[int]:
        """Those of the other domains on it."""
        others = (d for n, d in self._config.domains_on(switch).items() if n not in self.domains)
        return {port for domain in others for _, port in domain.ports()}

    def sees(self, outcome: Outcome, owner: str) -> bool:
        if outcome.shunt is not None:
            return self._client.reaches(outcome.shunt.domain)
        # An id that was only ever revoked has no domain.
        return self.is_whole or self.has_all_of_client(owner)

    def holds(self, holds: list[HoldView]) -> list[HoldView]:
        if self._client.domains is None:
            return holds
        found = []
        for hold in holds:
            if hold.domains is None:
                found.append(hold)
            elif own := [name for name in hold.domains if name in self.domains]:
                found.append(hold.model_copy(update={"domains": own}))
        return found

    def status(self, status: Status) -> Status:
        if self.is_whole:
            return status
        switches = self.switches
        # An error's text may quote any part of the config, or any shunt.
        faults = [
            fault if fault.domain else fault.model_copy(update={"error": _WITHHELD})
            for fault in status.faults
            if fault.domain in (None, *self.domains)
        ]
        return status.model_copy(
            update={
                "reload_problem": status.reload_problem and _WITHHELD,
                "faults": faults,
                "switches": [each for each in status.switches if each.name in switches],
                "domains": [each for each in status.domains if each.name in self.domains],
                "streams": {n: count for n, count in status.streams.items() if self.meets(n)},
                "holds": self.holds(status.holds),
            }
        )

    def meets(self, name: str) -> bool:
        """Whether that client has one of this token's domains."""
        other = self._config.clients.get(name)
        return self.is_whole or (other is not None and any(map(other.reaches, self.domains)))
