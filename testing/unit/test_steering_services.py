"""The balancer and the firewalls' service, with a slow store and across a reload."""

import asyncio
from time import monotonic

import pytest

from spillway.api.firewall import BeatOp, Keep, Ruleset
from spillway.api.messages import Code, Load, Refusal
from spillway.firewalls.service import Firewalls
from spillway.model.assignment import SensorCoverage
from spillway.model.capabilities import Capabilities
from spillway.model.shunt import ActiveShunt, ByteCounters, Key, Shunt
from spillway.sensors.balancer import Balancer
from support import sites
from support.waiting import eventually

BEAT = BeatOp(filtering=True, ruleset=None, epoch=0, synced=True, hears_peers=True, problem=None)
CLUSTER = sites.with_keys(sites.CLUSTER, "domains.campus.cluster", 'active = 1\nsilence = "1h"')


def domain_of(toml):
    return sites.config(toml).domains["campus"]


class SlowStore:
    """Applies writes in order, and completes none while `working` is clear."""

    def __init__(self):
        self.record, self.refuses = None, False
        self.working, self.blocked = asyncio.Event(), asyncio.Event()
        self.working.set()

    def save_domain(self, record):
        self.record = record
        if not self.working.is_set():
            self.blocked.set()
        return asyncio.ensure_future(self.working.wait())

    def change_domain(self, record, *_audit):
        if self.refuses:
            raise Refusal(Code.UNAVAILABLE, "the disk is full")
        return self.save_domain(record)

    async def sync(self):
        return await self.working.wait()

    async def stall(self, *changes):
        """Start these changes, and return once the first is waiting for the store."""
        self.working.clear()
        started = asyncio.gather(*changes, return_exceptions=True)
        await self.blocked.wait()
        return started


class Device:
    """A `Steering` that confirms every change."""

    steerable = ready = True
    capabilities = Capabilities()

    def __init__(self):
        self.down, self.assignment, self.slots = set(), None, None

    def port_is_up(self, number):
        return number not in self.down

    def set_coverage(self, coverage):
        self.assignment = coverage.assignment

    async def move_prefixes(self, step, _default_group, **_undo):
        self.assignment = step.applied_to(self.assignment)

    def set_slots(self, slots):
        self.slots = slots
        return asyncio.ensure_future(asyncio.sleep(0, True))

    @property
    def groups(self):
        return {piece.group for piece in self.assignment.pieces}

    @property
    def active(self):
        return list(self.slots.members.values())


class NoShunts:
    def end_unseen(self):
        """There is none to end."""

    def rehome(self, _serving):
        """There is none to move."""


@pytest.fixture
def store():
    return SlowStore()


@pytest.fixture
def device():
    return Device()


@pytest.fixture
async def balancer(device, store):
    domain = domain_of(sites.TOML)
    made = Balancer("campus", domain, device, store, SensorCoverage(), NoShunts(), None)
    made.ports_changed()
    return made


@pytest.fixture
async def firewalls(device, store):
    """A cluster in which fw1 is active, and fw2 and fw3 are standbys."""
    made = Firewalls("campus", domain_of(CLUSTER), device, store, sites.MEMBERS, None, None)
    for name in sites.MEMBERS[:3]:
        made.join(name, lambda _event: None)
        made.receive(name, BEAT)
    made.ports_changed()
    assert device.active == ["fw1"]
    return made


def fail(firewalls, device, *members):
    device.down |= {firewalls.cluster.config.members[name].lan_port for name in members}
    firewalls.ports_changed()


async def test_two_drains_and_a_first_report_at_once_are_all_stored(balancer, store):
    drains = await store.stall(*(balancer.drain(name, "admin", drained=True) for name in "ab"))
    balancer.report("zeek-1", "zeek-1", Load(load=0.1))
    store.working.set()
    assert await drains == [True, True]
    assert (store.record.drained, store.record.reporting) == (["a", "b"], ["zeek-1"])


async def test_a_drain_that_moves_nothing_is_not_overwritten_by_a_report(balancer, device, store):
    device.steerable = False
    drain = await store.stall(balancer.drain("a", "admin", drained=True))
    balancer.report("zeek-1", "zeek-1", Load(load=0.1))
    store.working.set()
    assert await drain == [False]
    assert (store.record.drained, store.record.reporting) == (["a"], ["zeek-1"])


async def test_prefixes_move_only_after_the_store_has_the_move(balancer, device, store):
    device.down.add(7)
    balancer.ports_changed()
    store.working.clear()
    running = asyncio.create_task(balancer.run())
    await store.blocked.wait()
    assert device.groups == {"a", "b"}
    # A reload interrupts the step, and gives the switch the stored assignment.
    running.cancel()
    await asyncio.wait([running])
    store.working.set()
    balancer.reconfigure(balancer.domain)
    assert (device.groups, device.assignment) == ({"a"}, store.record.coverage.assignment)


async def test_a_failed_group_loses_its_prefixes_though_the_disk_hangs(balancer, device, store):
    device.down.add(7)
    balancer.ports_changed()
    store.working.clear()
    running = asyncio.create_task(balancer.run())
    try:
        await eventually(lambda: device.groups == {"a"})
    finally:
        running.cancel()
        await asyncio.wait([running])


async def test_a_reload_makes_no_member_active_whose_link_is_down(firewalls, device):
    fail(firewalls, device, "fw2")
    two = CLUSTER.replace("active = 1", "active = 2")
    firewalls.reconfigure(domain_of(two), sites.MEMBERS, None, None)
    for name in sites.MEMBERS[:3]:
        firewalls.receive(name, BEAT)
    firewalls.reconciled()
    assert device.active == ["fw1", "fw3"]


async def test_a_change_that_the_store_refuses_has_no_effect(balancer, firewalls, device, store):
    store.refuses = True
    for service, name in ((balancer, "a"), (firewalls.cluster, "fw1")):
        with pytest.raises(Refusal, match="the disk is full"):
            await service.drain(name, "admin", drained=True)
    firewalls.reconciled()
    assert [group.state for group in balancer.status().groups] == ["up", "up"]
    assert device.active == ["fw1"]


async def test_a_reload_keeps_the_health_of_a_group_unless_its_ports_change(balancer, device):
    device.down.add(7)
    balancer.ports_changed()
    balancer.reconfigure(
        domain_of(sites.with_keys(sites.TOML, "domains.campus", "return_wait = 1"))
    )
    assert (device.groups, balancer.status().groups[1].state) == ({"a"}, "down")
    balancer.reconfigure(domain_of(sites.TOML.replace("zeek-2 = 7", "zeek-2 = 17")))
    assert balancer.status().groups[1].state == "filling"


async def test_a_failover_neither_waits_for_an_operator_nor_loses_their_changes(
    firewalls, device, store
):
    cluster = firewalls.cluster
    changes = await store.stall(
        cluster.drain("fw4", "admin", drained=True), cluster.resize(2, "admin")
    )
    fail(firewalls, device, "fw1")
    assert device.active == ["fw2"]
    store.working.set()
    assert await changes == [True, True]
    assert (store.record.drained, store.record.resized) == (["fw4"], (2, 1))
    assert list(store.record.members.values()) == device.active == ["fw2", "fw3"]


async def test_a_drain_is_refused_if_the_standbys_fail_while_it_is_stored(firewalls, device, store):
    drain = await store.stall(firewalls.cluster.drain("fw1", "admin", drained=True))
    fail(firewalls, device, "fw2", "fw3")
    store.working.set()
    [refusal] = await drain
    assert "no other member is ready" in refusal.reason
    assert (device.active, store.record.drained) == (["fw1"], [])


async def test_a_reload_sends_an_agent_the_new_ruleset_but_no_bypass_again(firewalls, device):
    shunt = Shunt(Key("zeek", "a"), sites.bypass(), "campus", "a", 0.0, 60.0, None)
    active, sent = ActiveShunt(shunt, monotonic(), ByteCounters(), 0.0), []
    firewalls.join("fw1", sent.append)
    firewalls.handback.keep(active)
    device.slots = None
    firewalls.reconfigure(domain_of(CLUSTER), sites.MEMBERS, "flush ruleset", None)
    firewalls.handback.keep(active)
    assert device.active == ["fw1"]
    assert Ruleset(text="flush ruleset") in sent
    assert sum(isinstance(event, Keep) for event in sent) == 1
    active.began += 1
    firewalls.handback.keep(active)
    assert sum(isinstance(event, Keep) for event in sent) == 2
