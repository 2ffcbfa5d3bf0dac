"""The kinds of fault.

Each is a generator that injects its fault, yields, and then removes it. Spillway must recover by
itself.
"""

import random
import signal
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from time import monotonic
from typing import NamedTuple

from spillway.api.messages import Action
from spillway_lab.bench.faults.checks import BANDS, GRACE, SWEEP
from spillway_lab.bench.faults.churn import LONG
from spillway_lab.bench.faults.expectations import owner_of
from spillway_lab.bench.faults.observer import Observer
from spillway_lab.bench.faults.switches import RelayedSwitch, spare_has_entries
from spillway_lab.bench.faults.table import Entry
from spillway_lab.lab import FOLDER
from spillway_lab.processes import Daemon, wait_for
from spillway_lab.requirements import LabError
from spillway_lab.topologies import CORE, FIREWALL, WAN_ROUTER

# The clock steps by more than most lifetimes, so that a deadline by the wall clock would be plainly
# wrong.
_STEP = int(2 * LONG)
_FOREIGN = "0xf111"
# This is the default of `openflow.timeout`.
_SWITCH_TIMEOUT = 5.0
_LATE_LIFETIME = 1.0
_DEFAULT_PATHS = range(1000, 4000)

Fault = Generator[None, None, None]


class FaultContext(NamedTuple):
    observer: Observer
    rng: random.Random
    # A fault that affects one switch takes this one.
    switch: RelayedSwitch
    # The first fault of a round meets a healthy system.
    first: bool

    def wait_for_effect(self, what: str, condition: Callable[[], object]) -> None:
        """Wait for the fault to take effect. It may never do so if other faults are active."""
        if self.first:
            self.observer.wait(what, condition)
        else:
            with suppress(LabError):
                wait_for(what, condition, 0.3)

    def revoke_and_hold(self) -> None:
        """Start one revoke and one hold while the fault is active."""
        churn = self.observer.churn
        for step in ("revoke", "hold"):
            churn.submit(partial(churn.end_one, step))

    def empty_the_switch(self) -> None:
        """Drop the switch's session and its table. It stays away while its relay is `refusing`."""
        relay = self.switch.relay
        relay.refusing = True
        relay.cut()
        self.observer.wait("the session to end", lambda: not relay.in_session)
        self.switch.change("delete")

    @contextmanager
    def without(self, daemon: Daemon) -> Iterator[None]:
        daemon.stop(self.rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM]))
        yield
        daemon.start()


def controller(context: FaultContext) -> Fault:
    with context.without(context.observer.env.lab.controller):
        yield


def bridge(context: FaultContext) -> Fault:
    with context.without(context.observer.env.lab.bridge):
        yield


def zeek(context: FaultContext) -> Fault:
    with context.without(context.observer.env.lab.zeek):
        # The next Zeek will not want the shunts in this log.
        (FOLDER / "spillway.log").unlink(missing_ok=True)
        yield


def switch(context: FaultContext) -> Fault:
    with (
        context.observer.removing(*context.observer.env.switches),
        context.without(context.observer.env.lab.ovs.switch),
    ):
        yield


def reload(context: FaultContext) -> Fault:
    context.observer.env.reload(never_block=["203.0.113.53"])
    yield
    context.observer.env.reload(never_block=[])


def stall(context: FaultContext) -> Fault:
    """Stall the OpenFlow connection, sometimes for longer than the controller's timeout."""
    flowing = context.switch.relay.flowing
    flowing.clear()
    until = monotonic() + (_SWITCH_TIMEOUT + 0.5 if context.rng.random() < 0.1 else 0.5)
    context.revoke_and_hold()
    yield
    _sleep_until(until)
    flowing.set()


def late_delivery(context: FaultContext) -> Fault:
    """Deliver bypasses to the switch after their deadlines, from a controller that has died."""
    churn, env = context.observer.churn, context.observer.env
    context.switch.relay.flowing.clear()
    for _ in range(8):
        churn.submit(partial(churn.request, Action.BYPASS, _LATE_LIFETIME))
    time.sleep(0.5)
    env.lab.controller.stop()
    overdue = monotonic() + _LATE_LIFETIME + GRACE + SWEEP
    yield
    _sleep_until(overdue)
    context.switch.relay.flowing.set()
    time.sleep(_LATE_LIFETIME / 2)
    env.lab.controller.start()


def refused_deletes(context: FaultContext) -> Fault:
    relay = context.switch.relay
    context.observer.deletes_refused = True
    if context.observer.env.neighbours:
        # A recheck writes a bypass again, and the bypass may end if its guard cannot be deleted.
        context.observer.allow_early_ends()
    relay.refuses_deletes, before = True, relay.refused_deletes
    context.revoke_and_hold()
    context.wait_for_effect("a delete to be refused", lambda: relay.refused_deletes > before)
    yield
    relay.refuses_deletes = False


def spare_switch(context: FaultContext) -> Fault:
    """Drop the border switch's session, and connect a spare with its datapath id first."""
    relay = context.switch.relay
    relay.refusing = True
    relay.cut()
    with context.switch.spare():
        context.wait_for_effect("the spare to get a table", spare_has_entries)
        context.revoke_and_hold()
        yield
        relay.refusing = False
        if context.first:
            time.sleep(0.5)


def second_controller(context: FaultContext) -> Fault:
    with context.switch.second_target():
        is_connected = partial(context.observer.env.second_is_connected, context.switch)
        context.wait_for_effect("the second controller to connect", is_connected)
        yield


def poor_switch(context: FaultContext) -> Fault:
    """Bring the switch back empty, slow and without extensions, and later restore it."""
    observer, relay = context.observer, context.switch.relay
    observer.allow_early_ends()
    with observer.removing(context.switch):
        context.empty_the_switch()
    relay.limited, relay.refusing = True, False
    observer.settle()
    yield
    relay.limited = False
    relay.cut()


def full_table(context: FaultContext) -> Fault:
    """Fill the table as another program, and then displace a block, which must come back."""
    observer = context.observer
    observer.allow_early_ends()
    refusals = observer.churn.refusals["table_full"]

    def fill_table(*first: str) -> None:
        fill = (f"add cookie={_FOREIGN},priority=5,udp,tp_dst={n},actions=drop" for n in range(200))
        # The switch refuses the entries that do not fit.
        with suppress(LabError):
            context.switch.change(*first, *fill)

    def is_refusing() -> bool:
        fill_table()
        time.sleep(0.2)
        return observer.churn.refusals["table_full"] > refusals

    victim = context.rng.choice(observer.churn.lasting(observer.blocklist))
    with context.switch.table_of(len(context.switch.entries())):
        observer.wait("a request to be refused", is_refusing)
        with observer.removing():
            fill_table(*(f"delete ip,{side}={victim.remote}" for side in ("nw_src", "nw_dst")))
        observer.settle(foreign=_FOREIGN)
        yield
    context.switch.entries()
    context.switch.change(f"delete cookie={_FOREIGN}/-1")


def deleted(context: FaultContext) -> Fault:
    """Delete one entry, ten or all, when the fault begins and again when it ends."""

    def delete() -> None:
        entries, count = context.switch.entries(), context.rng.choice([1, 1, 10, 10, None])
        some = context.rng.sample(entries, min(count or 0, len(entries)))
        steps = [f"delete cookie={entry.cookie}/-1" for entry in some] if count else ["delete"]
        with context.observer.removing():
            context.switch.change(*steps)

    delete()
    yield
    delete()


def altered(context: FaultContext) -> Fault:
    """Change entries but keep their cookies: other actions, priority, match, or no timeout."""
    observer, entries = context.observer, context.switch.entries()

    def one_of(band: range, ids: list[str] | None = None) -> list[Entry]:
        """Pick one matching entry, or none if an earlier fault has removed them all."""
        owners = {None} if ids is None else set(ids)
        found = [e for e in entries if e.priority in band and owner_of(e) in owners]
        return context.rng.sample(found, min(1, len(found)))

    blocks = partial(one_of, BANDS[Action.BLOCK], observer.blocklist)
    steps = [
        *(f"add {e._replace(actions='drop').flow_mod}" for e in one_of(_DEFAULT_PATHS)),
        *(f"add {e._replace(match='udp,tp_dst=9').flow_mod}" for e in one_of(_DEFAULT_PATHS)),
        *(f"add {e._replace(actions='output:7').flow_mod}" for e in blocks()),
        *(f"delete cookie={e.cookie}/-1\nadd {e._replace(priority=5).flow_mod}" for e in blocks()),
    ]
    if observer.exemptions.early_ends < monotonic():
        # Re-add a bypass only if none may end early. This could otherwise bring back one that the
        # controller has just ended.
        steps += [f"add {e.flow_mod}" for e in one_of(BANDS[Action.BYPASS], observer.bypasses)]
    # A full table refuses some of these changes.
    with observer.removing(), suppress(LabError):
        context.switch.change(*steps)
    yield


def one_switch(context: FaultContext) -> Fault:
    """Cut one switch's cables and its session, and bring it back with an empty table."""
    network, switch = context.observer.env.lab.network, context.switch
    with context.observer.removing(switch):
        network.set_cables(switch.name, up=False)
        context.empty_the_switch()
        context.revoke_and_hold()
        yield
        network.set_cables(switch.name, up=True)
    switch.relay.refusing = False


def next_hop(context: FaultContext) -> Fault:
    env = context.observer.env
    assert env.neighbours is not None
    for link in env.lab.settings.layout.links:
        env.neighbours.fail_over(context.rng.choice([WAN_ROUTER, CORE]), link.name)
    yield


def firewall_failover(context: FaultContext) -> Fault:
    env = context.observer.env
    assert env.neighbours is not None
    for link in env.lab.settings.layout.links:
        for side in (link.inside, link.outside):
            env.neighbours.fail_over(FIREWALL, side)
    yield


def reroute(context: FaultContext) -> Fault:
    """Have the routers choose a switch for each direction anew, at the start and at the end."""
    routers = context.observer.env.lab.network.routers

    def steer() -> None:
        out, back = context.rng.choices(list(routers.links), k=2)
        routers.steer(out=out, back=back)

    steer()
    yield
    steer()


def shared_deadline(context: FaultContext) -> Fault:
    """Let thousands of bypasses reach one deadline while other faults begin."""
    observer = context.observer
    hosts = observer.churn.new_hosts(observer.load.batch)
    deadline = monotonic() + 1.3 * observer.install_seconds * len(hosts) + 1
    observer.batch = observer.request_many(Action.BYPASS, hosts, deadline)
    _sleep_until(deadline - 0.5)
    yield
    _sleep_until(deadline + 0.5)


def mass_hold(context: FaultContext) -> Fault:
    """End thousands of bypasses with one hold while other faults begin."""
    observer, churn = context.observer, context.observer.churn
    hosts = churn.new_hosts(observer.load.batch)
    policy = f"batch-{hosts[0]}"
    observer.batch = observer.request_many(Action.BYPASS, hosts, monotonic() + LONG, policy)
    churn.submit(partial(churn.hold, policy, observer.batch))
    yield


def full_disk(context: FaultContext, *, restart: bool) -> Fault:
    env, churn = context.observer.env, context.observer.churn
    with env.full_disk():
        refusals = churn.refusals["store"]
        context.wait_for_effect("the store to fail", lambda: churn.refusals["store"] > refusals)
        context.revoke_and_hold()
        if restart:
            ends = churn.refusals["unconfirmed"]
            context.wait_for_effect(
                "an end to be answered", lambda: churn.refusals["unconfirmed"] > ends
            )
            with context.without(env.lab.controller):
                env.top_up_disk()
            context.observer.settle()
        yield


def clock(context: FaultContext, *, seconds: int, restart: bool) -> Fault:
    env = context.observer.env
    if restart:
        with context.without(env.lab.controller):
            env.step_clock(seconds)
            yield
    else:
        env.step_clock(seconds)
        yield


class Kind(NamedTuple):
    inject: Callable[[FaultContext], Fault]
    # This is how often the kind is drawn, relative to the others.
    weight: int
    # The fault needs these parts to itself. Two faults that name the same part do not overlap.
    parts: str = ""
    # If this is true, the fault must be the first of its round.
    opens: bool = False
    needs: str | None = None
    # If this is true, the fault needs the routed border with two switches.
    routed: bool = False


KINDS = {
    "controller": Kind(controller, 5, "controller"),
    "bridge": Kind(bridge, 2, "bridge", needs="Zeek"),
    "zeek": Kind(zeek, 2, "zeek", needs="Zeek"),
    "switch": Kind(switch, 5, "switch"),
    "reload": Kind(reload, 4, "controller"),
    "stall": Kind(stall, 4, "relay"),
    "late_delivery": Kind(late_delivery, 4, "controller relay session switch", opens=True),
    "refused_deletes": Kind(refused_deletes, 4, "deletes"),
    "spare_switch": Kind(spare_switch, 3, "session"),
    "second_controller": Kind(second_controller, 4, "second"),
    "poor_switch": Kind(poor_switch, 2, "session", opens=True),
    "full_table": Kind(full_table, 3, "switch", opens=True),
    "deleted": Kind(deleted, 2, "switch"),
    "altered": Kind(altered, 2, "switch"),
    "one_switch": Kind(one_switch, 4, "switch session relay routes", routed=True),
    "next_hop": Kind(next_hop, 3, "routers", routed=True),
    "firewall_failover": Kind(firewall_failover, 2, "routers", routed=True),
    "reroute": Kind(reroute, 3, "routes", routed=True),
    "shared_deadline": Kind(shared_deadline, 6, "batch", opens=True),
    "mass_hold": Kind(mass_hold, 3, "batch", opens=True),
    "full_disk": Kind(partial(full_disk, restart=False), 2, "disk"),
    "full_disk_restart": Kind(partial(full_disk, restart=True), 2, "disk", opens=True),
    **{
        f"clock_{way}{'_restart' * restart}": Kind(
            partial(clock, seconds=seconds, restart=restart),
            1,
            "clock controller" if restart else "clock",
            needs="libfaketime",
        )
        for restart in (False, True)
        for way, seconds in (("back", -_STEP), ("forward", _STEP))
    },
}


def _sleep_until(moment: float) -> None:
    time.sleep(max(0.0, moment - monotonic()))
