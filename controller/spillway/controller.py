"""The running controller: its switches, balancers and shunts, and the streams that follow them."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from importlib.metadata import version

from spillway.api.messages import Code, Load, Outcome, Refusal
from spillway.api.status import Status
from spillway.balancer import Balancer
from spillway.cluster.manager import Manager
from spillway.config.load import Site
from spillway.core import limits
from spillway.core.sight import Sight
from spillway.core.table import Table
from spillway.domain_status import domain_status
from spillway.history import History
from spillway.hold_desk import HoldDesk
from spillway.journal import Journal
from spillway.openflow.dialect import SwitchError
from spillway.openflow.switch import Switch
from spillway.service import Shunts
from spillway.store import Store
from spillway.way_back import WayBack

CHECKPOINT_INTERVAL = 30.0


class Controller:
    def __init__(self, site: Site, store: Store) -> None:
        self.site = site
        self.config = config = site.config
        self.switches = {
            name: Switch(
                name,
                switch,
                Table(switch, site.default_entry_counts[name]),
                max((p for d in config.domains_on(name).values() for _, p in d.ports()), default=0),
            )
            for name, switch in config.switches.items()
        }
        # For each client, its open streams and how to tell each that a shunt has ended.
        self.streams: dict[str, dict[Hashable, Callable[[Outcome], None]]] = defaultdict(dict)
        journal, sights = Journal(store), {name: Sight() for name in config.domains}
        self.clusters = {
            name: Manager(
                name, domain, self.switches[domain.switch], site.rulesets.get(name), journal
            )
            for name, domain in config.domains.items()
            if domain.cluster is not None
        }
        serving = {name: cluster.serving for name, cluster in self.clusters.items()}
        self.ways_back = {
            name: WayBack(domain, config.agents_of(name), serving.get(name))
            for name, domain in config.domains.items()
        }
        self.shunts = Shunts(config, self.switches, sights, self.ways_back, journal, self._announce)
        self.balancers = {
            name: Balancer(
                name, domain, self.switches[domain.switch], sights[name], self.shunts, journal
            )
            for name, domain in config.domains.items()
        }
        self.journal = journal
        by_domain = {name: self.switches[domain.switch] for name, domain in config.domains.items()}
        self.holds = HoldDesk(self.shunts, journal, by_domain)
        self.history = History(site.store_path)
        self._version = version("spillway")

    def status(self) -> Status:
        return Status(
            version=self._version,
            switches=[switch.status() for switch in self.switches.values()],
            domains=[
                domain_status(b, self.shunts.of_domain(n), self.ways_back[n], self.clusters.get(n))
                for n, b in self.balancers.items()
            ],
            streams={client: len(streams) for client, streams in self.streams.items() if streams}
            | dict.fromkeys(self.shunts.feeds.reporting(), 1),
            holds=self.holds.placed(),
        )

    def report_load(self, client: str, process: str, load: Load) -> None:
        sensor, domains = limits.find_sensor(self.config, self.config.clients[client], process)
        for name in domains:
            self.balancers[name].report(sensor, process, load)

    async def drain(self, client: str, domain: str, group: str, *, drained: bool) -> bool:
        self._check_operator(client, domain)
        return await self.balancers[domain].drain(group, client, drained=drained)

    def cluster_for(self, client: str, domain: str) -> Manager:
        """For an operator to change."""
        self._check_operator(client, domain)
        if domain not in self.clusters:
            raise Refusal(Code.NOT_FOUND, f"domain {domain} has no firewall cluster")
        return self.clusters[domain]

    async def keep_checkpoints(self) -> None:
        while True:
            await asyncio.sleep(CHECKPOINT_INTERVAL)
            await self.shunts.checkpoint()
            await self.journal.forget(self.config.store.retention)

    def abilities_changed(self, switch: Switch) -> None:
        self.shunts.refit(switch)
        for cluster in self._clusters_on(switch):
            cluster.refit()

    def ports_changed(self, switch: Switch) -> None:
        for cluster in self._clusters_on(switch):
            cluster.ports_changed()
        for name in self.config.domains_on(switch.name):
            self.balancers[name].ports_changed()

    def reconciled(self, switch: Switch, began: float, refused: Mapping[int, SwitchError]) -> None:
        self.shunts.reconciled(switch, began, refused)
        for cluster in self._clusters_on(switch):
            cluster.review()
        for name in self.config.domains_on(switch.name):
            self.balancers[name].reconciled()

    def _clusters_on(self, switch: Switch) -> list[Manager]:
        return [cluster for cluster in self.clusters.values() if cluster.switch is switch]

    def _check_operator(self, client: str, domain: str) -> None:
        limits.check_operator(self.config.clients[client])
        if domain not in (known := self.config.domains_of(self.config.clients[client])):
            raise Refusal(
                Code.NOT_FOUND, f"no domain {domain}; this client has: {', '.join(known)}"
            )

    def _announce(self, client: str, outcome: Outcome, asked_by: Hashable) -> None:
        for stream, tell in self.streams[client].items():
            if stream is not asked_by:
                tell(outcome)
