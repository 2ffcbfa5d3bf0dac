"""The OpenFlow back end: its switches, and an enforcer and a steering for each domain."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from ipaddress import ip_address

from spillway.api.messages import Action, Flow, Refusal, ShuntRequest
from spillway.api.settings import BadKey
from spillway.api.status import SwitchStatus
from spillway.backends.openflow.codec import SwitchError
from spillway.backends.openflow.enforcer import OpenFlowEnforcer
from spillway.backends.openflow.listener import Listener
from spillway.backends.openflow.ownership import Identity
from spillway.backends.openflow.shunt_entries import block_layout, guard_of, shunt_entries
from spillway.backends.openflow.steering import OpenFlowSteering
from spillway.backends.openflow.switch import Switch
from spillway.backends.openflow.table import count_entries
from spillway.backends.openflow.v1_3 import OpenFlow13
from spillway.config.load import ConfigConflict, Site
from spillway.config.schema import Config
from spillway.interfaces.backend import DeviceListener
from spillway.model.capabilities import Capabilities, check_switch
from spillway.model.shunt import Key, Shunt
from spillway.model.topology import DomainConfig
from spillway.util.tasks import in_batches


@dataclass
class AttachedDomain:
    """One domain on its switch. It passes the switch's events on, in the domain's own terms."""

    config: DomainConfig
    switch: Switch
    enforcer: OpenFlowEnforcer
    steering: OpenFlowSteering
    listener: DeviceListener

    def capabilities_changed(self) -> None:
        self.enforcer.configure(self.config, self.switch)
        self.steering.capabilities_changed()
        self.listener.capabilities_changed()

    def ports_changed(self) -> None:
        self.listener.ports_changed()

    def reconciled(self, read_at: float, refused: Mapping[int, SwitchError]) -> None:
        self.steering.count_standing()
        shunts = {
            claim.key: str(error)
            for cookie, error in refused.items()
            for claim in self.switch.table.claims_on(cookie)
            if claim.key in self.enforcer.claims
        }
        self.listener.reconciled(read_at, shunts)


class OpenFlowBackend:
    """A `Backend` for switches that speak OpenFlow 1.3 or 1.0."""

    def __init__(self, site: Site) -> None:
        self.switches: dict[str, Switch] = {}
        self.domains: dict[str, AttachedDomain] = {}
        self._site = site
        self._identity = Identity(site.store_path)
        self._listener = Listener(site)

    def protocols(self) -> Mapping[str, Callable[[], asyncio.BaseProtocol]]:
        return {"openflow": self._listener.protocol}

    def status(self) -> list[SwitchStatus]:
        return [switch.status() for switch in self.switches.values()]

    async def stop(self) -> None:
        await self._listener.stop()

    async def check_config(self, config: Config, shunts: Collection[Shunt]) -> dict[Key, str]:
        known = {name: self._with_dpid(each.dpid) for name, each in config.switches.items()}
        for name, switch in known.items():
            if switch and switch.config.table != config.switches[name].table:
                raise ConfigConflict(f"switches.{name}.table: only a restart can change this")
        same_blocks = {
            name
            for name, domain in config.domains.items()
            if name in self.domains
            and block_layout(domain) == block_layout(self.domains[name].config)
        }
        unfit: dict[Key, str] = {}
        block_entries = defaultdict[str, set[int]](set)
        async for batch in in_batches([s for s in shunts if s.domain in config.domains]):
            for shunt in batch:
                domain = config.domains[shunt.domain]
                if shunt.action is not Action.BLOCK:
                    switch = known[domain.switch]
                    found = switch.found if switch else Capabilities()
                    try:
                        check_switch(shunt, config.switches[domain.switch], found)
                    except Refusal as refusal:
                        unfit[shunt.key] = refusal.reason
                elif shunt.domain not in same_blocks:
                    entries = shunt_entries(shunt, domain, tcp_flags=True)
                    block_entries[domain.switch].update(entry.cookie for entry in entries)
                elif claim := self.domains[shunt.domain].enforcer.claims.get(shunt.key):
                    block_entries[domain.switch].update(claim.entries)
        for name, switch in known.items():
            # A table that is too full already may stay as full.
            tolerated = max(0, switch.table.shortage) if switch else 0
            check_room(config, name, len(block_entries[name]), tolerated)
        return unfit

    @asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            for switch in self.switches.values():
                await stack.enter_async_context(switch.paused())
            try:
                yield
            finally:
                # A new switch is not paused, so it may connect only once its table is whole.
                by_dpid = {switch.config.dpid: switch for switch in self.switches.values()}
                self._listener.configure(self._site, by_dpid)

    def configure(self, site: Site) -> None:
        self._site, config = site, site.config
        self.switches = {
            name: self._with_dpid(each.dpid) or Switch(each, self._identity)
            for name, each in config.switches.items()
        }
        for name, switch in self.switches.items():
            switch.configure(name, config)
        self.domains = {name: each for name, each in self.domains.items() if name in config.domains}

    def attach(
        self, domain: str, listener: DeviceListener
    ) -> tuple[OpenFlowEnforcer, OpenFlowSteering]:
        config = self._site.config.domains[domain]
        switch = self.switches[config.switch]
        if before := self.domains.get(domain):
            enforcer, steering = before.enforcer, before.steering
            # Comparing an object with itself is quick, and each shunt's update does that.
            config = before.config if before.config == config else config
            enforcer.configure(config, switch)
            steering.configure(config, switch)
        else:
            enforcer, steering = OpenFlowEnforcer(config, switch), OpenFlowSteering(config, switch)
        self.domains[domain] = AttachedDomain(config, switch, enforcer, steering, listener)
        switch.observers.append(self.domains[domain])
        return enforcer, steering

    def _with_dpid(self, dpid: int) -> Switch | None:
        return next((s for s in self.switches.values() if s.config.dpid == dpid), None)


def check_room(config: Config, name: str, block_entries: int = 0, tolerated: int = 0) -> None:
    """Raise unless a switch's default paths and blocks fit. Bypasses give way, and do not count."""
    try:
        paths, size = count_entries(config, name), config.switches[name].max_entries
    except BadKey as error:
        raise ConfigConflict(f"{error.key}: {error}") from None
    # One more entry names the switch's controller.
    if block_entries and paths + 1 + block_entries - size > tolerated:
        raise ConfigConflict(
            f"switches.{name}.max_entries: {size} is too few: the default paths need {paths} "
            f"entries, and the blocks {block_entries}; remove some blocks first"
        )


def warm_up(config: Config) -> None:
    """Make the message templates of the usual bypasses, or the first transfer would wait."""
    codec = OpenFlow13()
    # Nothing is sent, and a template serves every address. These two cannot be local.
    remote = {4: ip_address("224.0.0.1"), 6: ip_address("ff02::1")}
    for name, domain in config.domains.items():
        if domain.cluster is not None:
            # Its entries have outputs that only the table knows.
            continue
        group = min(domain.enabled_groups, default=None)
        tcp_flags = config.switches[domain.switch].tcp_flags is not False
        for version, prefix in {prefix.version: prefix for prefix in domain.prefixes}.items():
            near, far = prefix.network_address, remote[version]
            # These are an early bypass in each direction, and an exact one.
            for orig_p, resp_p in (None, 1), (1, None), (1, 1):
                flow = Flow(proto="tcp", orig_h=near, orig_p=orig_p, resp_h=far, resp_p=resp_p)
                request = ShuntRequest(action=Action.BYPASS, match=flow)
                shunt = Shunt(Key("", ""), request, name, group, 0.0, None, None)
                for entry in shunt_entries(shunt, domain, tcp_flags=tcp_flags):
                    for each in (entry, guard_of(entry) or entry):
                        codec.add(1, each, 0)
                        codec.delete(1, each.cookie, each.place)
