"""The running controller: its switches, balancers and shunts, and the streams that follow them."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from copy import copy
from importlib.metadata import version

from spillway.api.messages import Code, Load, Outcome, Refusal
from spillway.api.status import Status
from spillway.api.values import printable
from spillway.app.status import domain_status
from spillway.backends.openflow.codec import SwitchError
from spillway.backends.openflow.identity import Identity
from spillway.backends.openflow.switch import Switch
from spillway.backends.openflow.table import Table
from spillway.config.load import Site
from spillway.firewalls.cluster import ClusterManager
from spillway.firewalls.handback import FirewallHandback
from spillway.sensors.balancer import Balancer
from spillway.shunts import limits, succession, upkeep
from spillway.shunts.drafts import Draft
from spillway.shunts.hold_service import HoldService
from spillway.shunts.holds import HoldRegister
from spillway.shunts.service import ShuntService
from spillway.storage.database import Store
from spillway.storage.history import History
from spillway.storage.journal import Journal
from spillway.util.locks import ReloadLock
from spillway.util.tasks import Job, faults_of_loop

log = logging.getLogger(__name__)

CHECKPOINT_INTERVAL = 30.0
STORE_CHECK_INTERVAL = 2.0


class Controller:
    """What `__init__` makes outlives a reload. What `_build` makes is then made anew."""

    def __init__(self, site: Site, store: Store) -> None:
        self.gate = ReloadLock()
        # For each client, its open streams and how to tell each that a shunt has ended.
        self.streams: dict[str, dict[Hashable, Callable[[Outcome], None]]] = defaultdict(dict)
        # Called whenever what a switch can do has been confirmed.
        self.on_reconciled: set[Callable[[], None]] = set()
        # Why the last reload failed, if it did.
        self.reload_problem: str | None = None
        self.faults = faults_of_loop()
        self.journal = Journal(store)
        self.history = History(site.store_path)
        self._holds = HoldRegister(self.journal)
        self._version = version("spillway")
        self._identity = Identity(site.store_path)
        self.switches: dict[str, Switch] = {}
        self._build(site, self._new_shunts(site))

    def draft(self, site: Site) -> Draft:
        return Draft(self.shunts, self._new_shunts(site), site.config)

    def _new_shunts(self, site: Site) -> ShuntService:
        """With new switches, of which each is taken to be what it was last found to be."""
        known, switches = {each.config.dpid: each for each in self.switches.values()}, {}
        for name, each in site.config.switches.items():
            # One more entry names the switch's controller.
            table = Table(each, site.default_entry_counts[name] + 1)
            switches[name] = switch = Switch(name, site.config, table, self._identity)
            if before := known.get(each.dpid):
                switch.assume(before.dialect, before.found)
        return ShuntService(site.config, switches, self.journal, self._holds, self._announce)

    def _build(self, site: Site, shunts: ShuntService) -> None:
        self.site = site
        self._holds.on_change = []
        self.config = config = site.config
        self.shunts, self.switches = shunts, shunts.switches
        journal, sights = self.journal, shunts.sights
        self.clusters = {
            name: ClusterManager(
                name, domain, self.switches[domain.switch], site.rulesets.get(name), journal
            )
            for name, domain in config.domains.items()
            if domain.cluster is not None
        }
        serving = {name: cluster.serving for name, cluster in self.clusters.items()}
        self.ways_back = {
            name: FirewallHandback(domain, config.agents_of(name), serving.get(name))
            for name, domain in config.domains.items()
        }
        shunts.ways_back |= self.ways_back
        self.balancers = {
            name: Balancer(
                name, domain, self.switches[domain.switch], sights[name], self.shunts, journal
            )
            for name, domain in config.domains.items()
        }
        self.holds = HoldService(self.shunts, journal, self.balancers, self.ways_back)

    def restore(self) -> None:
        succession.restore(self.shunts, self.config, self.journal)

    def rebuild(self, site: Site, draft: Draft) -> None:
        """Make the parts as at start, and give them the clients that the old ones had."""
        old, followers = copy(self), self._holds.on_change
        try:
            self._build(site, draft.new)
            draft.finish()
        except Exception:
            succession.retire(draft.new)
            vars(self).update(vars(old))
            self._holds.on_change = followers
            raise
        for name in self.clusters.keys() & old.clusters.keys():
            self.clusters[name].succeed(old.clusters[name])
        for name in self.ways_back.keys() & old.ways_back.keys():
            self.ways_back[name].succeed(old.ways_back[name])
        succession.succeed(self.shunts, old.shunts, site.config)

    def note_reload(self, problem: str | None) -> None:
        self.reload_problem = problem
        if problem:
            log.error("the reload failed, and the old config stays: %s", printable(problem))
        else:
            log.info("the config is reloaded")
            self.journal.note(None, "reloaded", "the config")

    def jobs(self) -> Iterator[Job]:
        """What runs in the background, until a stop or a reload."""
        yield Job("checkpoints", self.keep_checkpoints, CHECKPOINT_INTERVAL)
        yield Job("store check", self.watch_store, STORE_CHECK_INTERVAL)
        for name, balancer in self.balancers.items():
            yield Job("balancer", balancer.run, balancer.domain.balancer.interval, name)
        for name, cluster in self.clusters.items():
            yield Job("cluster manager", cluster.run, cluster.config.heartbeat, name)

    def status(self) -> Status:
        return Status(
            version=self._version,
            reload_problem=self.reload_problem,
            store_problem=self.journal.problem,
            faults=self.faults.current(),
            switches=[switch.status() for switch in self.switches.values()],
            domains=[
                domain_status(b, self.shunts.counts[n], self.ways_back[n], self.clusters.get(n))
                for n, b in self.balancers.items()
            ],
            streams={client: len(streams) for client, streams in self.streams.items() if streams}
            | dict.fromkeys(self.shunts.feeds.reporting(), 1),
            holds=self.holds.placed(),
        )

    def allows_early(self, client: str) -> bool:
        flagless = [name for name, switch in self.switches.items() if not switch.able.tcp_flags]
        known = self.config.clients.get(client)
        return known is not None and limits.allows_early(self.config, known, flagless)

    def report_load(self, client: str, process: str, load: Load) -> None:
        sensor, domains = limits.find_sensor(self.config, self.config.clients[client], process)
        for name in domains:
            self.balancers[name].report(sensor, process, load)

    async def drain(self, client: str, domain: str, group: str, *, drained: bool) -> bool:
        self._check_operator(client, domain)
        return await self.balancers[domain].drain(group, client, drained=drained)

    def cluster_for(self, client: str, domain: str) -> ClusterManager:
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

    async def watch_store(self) -> None:
        while True:
            self.journal.check()
            await asyncio.sleep(STORE_CHECK_INTERVAL)

    def abilities_changed(self, switch: Switch) -> None:
        upkeep.refit(self.shunts, switch)
        for cluster in self._clusters_on(switch):
            cluster.refit()
        for name in self.config.domains_on(switch.name):
            self.balancers[name].standing.refit()

    def ports_changed(self, switch: Switch) -> None:
        for cluster in self._clusters_on(switch):
            cluster.ports_changed()
        for name in self.config.domains_on(switch.name):
            self.balancers[name].ports_changed()

    def reconciled(self, switch: Switch, began: float, refused: Mapping[int, SwitchError]) -> None:
        upkeep.reconciled(self.shunts, switch, began, refused)
        for cluster in self._clusters_on(switch):
            cluster.review()
        for name in self.config.domains_on(switch.name):
            self.balancers[name].reconciled()
            self.ways_back[name].reconciled()
        for tell in self.on_reconciled:
            tell()

    def _clusters_on(self, switch: Switch) -> list[ClusterManager]:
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
