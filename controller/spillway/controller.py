"""The running controller: its switches, its shunts and the streams that follow them."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from importlib.metadata import version

from spillway.api.messages import Action, DomainStatus, Outcome, Status
from spillway.config.load import Site
from spillway.core.assignment import even_split
from spillway.core.default_paths import default_entries
from spillway.journal import Journal
from spillway.openflow.switch import Switch
from spillway.service import Shunts
from spillway.store import Store

CHECKPOINT_INTERVAL = 30.0


class Controller:
    def __init__(self, site: Site, store: Store) -> None:
        self.site = site
        self.config = config = site.config
        self.assignments = {name: even_split(domain) for name, domain in config.domains.items()}
        self.switches = {
            name: Switch(
                name,
                switch,
                (
                    entry
                    for domain_name, domain in config.domains_on(name).items()
                    for entry in default_entries(domain, self.assignments[domain_name])
                ),
            )
            for name, switch in config.switches.items()
        }
        # For each client, its open streams and how to tell each that a shunt has ended.
        self.streams: dict[str, dict[Hashable, Callable[[Outcome], None]]] = defaultdict(dict)
        self.shunts = Shunts(
            config, self.switches, self.assignments, Journal(store), self._announce
        )
        self._version = version("spillway")

    def status(self) -> Status:
        shunts = (live.shunt for live in self.shunts.live.values())
        counts = Counter((shunt.domain, shunt.request.action) for shunt in shunts)
        return Status(
            version=self._version,
            switches=[switch.status() for switch in self.switches.values()],
            domains=[
                DomainStatus(
                    name=name,
                    switch=domain.switch,
                    early_bypass=domain.early_bypass,
                    assignment={
                        group: [
                            str(p.prefix) for p in self.assignments[name].pieces if p.group == group
                        ]
                        for group in domain.sensor_groups
                    },
                    shunts={action: counts[name, action] for action in Action},
                )
                for name, domain in self.config.domains.items()
            ],
            streams={client: len(streams) for client, streams in self.streams.items() if streams},
        )

    async def keep_checkpoints(self) -> None:
        while True:
            await asyncio.sleep(CHECKPOINT_INTERVAL)
            await self.shunts.checkpoint()

    def _announce(self, client: str, outcome: Outcome, asked_by: Hashable) -> None:
        for stream, tell in self.streams[client].items():
            if stream is not asked_by:
                tell(outcome)
