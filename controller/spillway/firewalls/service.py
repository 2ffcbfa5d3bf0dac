"""`Firewalls`: one domain's firewall or cluster, and their agents."""

from collections.abc import Callable, Collection

from spillway.api.firewall import Event, Op, ReadyOp
from spillway.api.messages import Flow
from spillway.firewalls.cluster import ClusterManager
from spillway.firewalls.handback import FirewallHandback
from spillway.interfaces.steering import Steering
from spillway.interfaces.store import ClusterRecord, StateStore
from spillway.model.topology import DomainConfig


class Firewalls:
    """Passes the agents' messages and the switch's events to the handback and the cluster."""

    def __init__(
        self,
        name: str,
        config: DomainConfig,
        steering: Steering,
        store: StateStore,
        agents: Collection[str],
        ruleset: str | None,
        stored: ClusterRecord | None,
    ) -> None:
        self._name = name
        self._steering = steering
        self._store = store
        self.cluster: ClusterManager | None = None
        self.handback = FirewallHandback(config, agents, self._serving)
        self.reconfigure(config, agents, ruleset, stored)

    def reconfigure(
        self,
        config: DomainConfig,
        agents: Collection[str],
        ruleset: str | None,
        stored: ClusterRecord | None,
    ) -> None:
        """Take up a config. Only a new cluster uses `stored`, and its agents must `join` again."""
        self._agents = agents
        self.handback.reconfigure(config, agents)
        if config.cluster is None:
            self.cluster = None
        elif self.cluster:
            self.cluster.reconfigure(config, ruleset)
        else:
            self.cluster = ClusterManager(
                self._name, config, self._steering, self._store, ruleset, stored
            )

    def join(self, agent: str, send: Callable[[Event], None]) -> None:
        if self.cluster:
            self.cluster.join(agent, send)
        self.handback.join(agent, send)

    def leave(self, agent: str) -> None:
        self.handback.leave(agent)
        if self.cluster:
            self.cluster.leave(agent)

    def receive(self, agent: str, op: Op) -> None:
        if isinstance(op, ReadyOp):
            self.handback.answered(agent, op.key)
        elif self.cluster and agent in self.cluster.agents:
            self.cluster.receive(agent, op)

    def ports_changed(self) -> None:
        if self.cluster:
            self.cluster.ports_changed()

    def reconciled(self) -> None:
        if self.cluster:
            self.cluster.review()
        self.handback.reconciled()

    def _serving(self, flow: Flow | None) -> Collection[str]:
        """Without a cluster, every agent's firewall may see every flow."""
        return self.cluster.serving(flow) if self.cluster else self._agents
