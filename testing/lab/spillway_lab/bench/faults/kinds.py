"""The faults. Each lasts until its `yield` returns, and leaves the recovery to Spillway."""

import random
import signal
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from time import monotonic
from typing import NamedTuple

from spillway.api.messages import Action
from spillway_lab.bench.faults.churn import LONG
from spillway_lab.bench.faults.judge import BANDS, GRACE, SWEEP
from spillway_lab.bench.faults.ledger import owner_of
from spillway_lab.bench.faults.reading import Entry, ofctl, read_table
from spillway_lab.bench.faults.referee import Referee
from spillway_lab.lab import FOLDER
from spillway_lab.processes import Daemon, wait_for
from spillway_lab.requirements import LabError

# Longer than most lifetimes, so that a deadline judged by the wall clock is plainly wrong.
_STEP = int(2 * LONG)
_FOREIGN = "0xf111"
# The default of `openflow.timeout`.
_SWITCH_TIMEOUT = 5.0
_LATE_LIFETIME = 1.0
_DEFAULT_PATHS = range(1000, 4000)

Fault = Generator[None, None, None]


class Turn(NamedTuple):
    referee: Referee
    chance: random.Random
    # Whether it is the first of its round, and so meets a sound system.
    first: bool

    def bite(self, what: str, condition: Callable[[], object]) -> None:
        """Wait for the fault to show. Beside other faults it may never do so."""
        if self.first:
            self.referee.wait(what, condition)
        else:
            with suppress(LabError):
                wait_for(what, condition, 0.3)

    def end_two(self) -> None:
        """Have a revoke and a hold meet the fault."""
        churn = self.referee.churn
        for step in ("revoke", "hold"):
            churn.order(partial(churn.end_one, step))

    @contextmanager
    def without(self, daemon: Daemon) -> Iterator[None]:
        daemon.stop(self.chance.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM]))
        yield
        daemon.start()


def controller(turn: Turn) -> Fault:
    with turn.without(turn.referee.stage.lab.controller):
        yield


def bridge(turn: Turn) -> Fault:
    with turn.without(turn.referee.stage.lab.bridge):
        yield


def zeek(turn: Turn) -> Fault:
    with turn.without(turn.referee.stage.lab.zeek):
        # What this Zeek wanted, the next does not.
        (FOLDER / "spillway.log").unlink(missing_ok=True)
        yield


def switch(turn: Turn) -> Fault:
    with turn.referee.removing(restart=True), turn.without(turn.referee.stage.lab.ovs.switch):
        yield


def reload(turn: Turn) -> Fault:
    turn.referee.stage.reload(never_block=["203.0.113.53"])
    yield
    turn.referee.stage.reload(never_block=[])


def stall(turn: Turn) -> Fault:
    """Now and then for longer than the controller's patience."""
    flowing = turn.referee.stage.relay.flowing
    flowing.clear()
    until = monotonic() + (_SWITCH_TIMEOUT + 0.5 if turn.chance.random() < 0.1 else 0.5)
    turn.end_two()
    yield
    _sleep_until(until)
    flowing.set()


def late_delivery(turn: Turn) -> Fault:
    """The switch gets bypasses whose deadlines have passed, from a controller that has died."""
    churn, stage = turn.referee.churn, turn.referee.stage
    stage.relay.flowing.clear()
    for _ in range(8):
        churn.order(partial(churn.request, Action.BYPASS, _LATE_LIFETIME))
    time.sleep(0.5)
    stage.lab.controller.stop()
    overdue = monotonic() + _LATE_LIFETIME + GRACE + SWEEP
    yield
    _sleep_until(overdue)
    stage.relay.flowing.set()
    time.sleep(_LATE_LIFETIME / 2)
    stage.lab.controller.start()


def refused_deletes(turn: Turn) -> Fault:
    relay = turn.referee.stage.relay
    turn.referee.deletes_refused = True
    relay.refuses_deletes, before = True, relay.refused_deletes
    turn.end_two()
    turn.bite("a delete to be refused", lambda: relay.refused_deletes > before)
    yield
    relay.refuses_deletes = False


def spare_switch(turn: Turn) -> Fault:
    """The border's session drops, and a spare calls before the border is back."""
    stage = turn.referee.stage
    stage.relay.shut = True
    stage.relay.cut()
    with stage.spare_switch():
        turn.bite("the spare to get a table", stage.spare_has_entries)
        turn.end_two()
        yield
        stage.relay.shut = False
        if turn.first:
            time.sleep(0.5)


def second_controller(turn: Turn) -> Fault:
    stage = turn.referee.stage
    with stage.second_target():
        turn.bite("the second controller to connect", stage.second_is_connected)
        yield


def poor_switch(turn: Turn) -> Fault:
    """The switch comes back empty, slow and without extensions; later it is as it was."""
    referee, relay = turn.referee, turn.referee.stage.relay
    referee.allow_giving_way()
    with referee.removing(restart=True):
        relay.shut = True
        relay.cut()
        referee.wait("the session to end", lambda: not relay.in_session)
        ofctl("del-flows")
    relay.poor, relay.shut = True, False
    referee.settle()
    yield
    relay.poor = False
    relay.cut()


def full_table(turn: Turn) -> Fault:
    """Another program takes all the room, and then that of a block. The block must come back."""
    referee = turn.referee
    referee.allow_giving_way()
    refusals = referee.churn.refusals["table_full"]

    def crowd_in(*first: str) -> None:
        fill = (f"add cookie={_FOREIGN},priority=5,udp,tp_dst={n},actions=drop" for n in range(200))
        # It ends in the switch's refusal.
        with suppress(LabError):
            ofctl("add-flows", "-", stdin="\n".join([*first, *fill]))

    def is_refusing() -> bool:
        crowd_in()
        time.sleep(0.2)
        return referee.churn.refusals["table_full"] > refusals

    victim = turn.chance.choice(referee.churn.lasting(referee.blocklist))
    with referee.stage.table_of(len(_entries())):
        referee.wait("a request to be refused", is_refusing)
        with referee.removing(restart=False):
            crowd_in(*(f"delete ip,{side}={victim.remote}" for side in ("nw_src", "nw_dst")))
        referee.settle(foreign=_FOREIGN)
        yield
    _entries()
    ofctl("del-flows", f"cookie={_FOREIGN}/-1")


def deleted(turn: Turn) -> Fault:
    """One entry, ten or all, as the fault begins and again as it ends."""

    def delete() -> None:
        entries, count = _entries(), turn.chance.choice([1, 1, 10, 10, None])
        some = turn.chance.sample(entries, min(count or 0, len(entries)))
        steps = [f"delete cookie={entry.cookie}/-1" for entry in some] if count else ["delete"]
        with turn.referee.removing(restart=False):
            ofctl("add-flows", "-", stdin="\n".join(steps))

    delete()
    yield
    delete()


def altered(turn: Turn) -> Fault:
    """Each under its own cookie: other actions, no timeout, another priority, a second match."""
    referee, entries = turn.referee, _entries()

    def one_of(band: range, ids: list[str] | None = None) -> list[Entry]:
        """None, if a fault before this one has left the table without any."""
        owners = {None} if ids is None else set(ids)
        found = [e for e in entries if e.priority in band and owner_of(e) in owners]
        return turn.chance.sample(found, min(1, len(found)))

    blocks = partial(one_of, BANDS[Action.BLOCK], referee.blocklist)
    steps = [
        *(f"add {e._replace(actions='drop')}" for e in one_of(_DEFAULT_PATHS)),
        *(f"add {e._replace(match='udp,tp_dst=9')}" for e in one_of(_DEFAULT_PATHS)),
        *(f"add {e._replace(actions='output:7')}" for e in blocks()),
        *(f"delete cookie={e.cookie}/-1\nadd {e._replace(priority=5)}" for e in blocks()),
    ]
    if referee.excuses.giving_way < monotonic():
        # Otherwise this could bring back one that the controller has just ended.
        steps += [f"add {entry}" for entry in one_of(BANDS[Action.BYPASS], referee.bypasses)]
    # A full table refuses some.
    with referee.removing(restart=False), suppress(LabError):
        ofctl("add-flows", "-", stdin="\n".join(steps))
    yield


def shared_deadline(turn: Turn) -> Fault:
    """Thousands of bypasses reach one deadline, and other faults come as they do."""
    referee = turn.referee
    hosts = referee.churn.new_hosts(referee.load.crowd)
    deadline = monotonic() + 1.3 * referee.install_seconds * len(hosts) + 1
    referee.crowd = referee.request_many(Action.BYPASS, hosts, deadline)
    _sleep_until(deadline - 0.5)
    yield
    _sleep_until(deadline + 0.5)


def mass_hold(turn: Turn) -> Fault:
    """One hold ends thousands of bypasses, and other faults come as it does."""
    referee, churn = turn.referee, turn.referee.churn
    hosts = churn.new_hosts(referee.load.crowd)
    policy = f"crowd-{hosts[0]}"
    referee.crowd = referee.request_many(Action.BYPASS, hosts, monotonic() + LONG, policy)
    churn.order(partial(churn.hold, policy, referee.crowd))
    yield


def full_disk(turn: Turn, *, restart: bool) -> Fault:
    stage, churn = turn.referee.stage, turn.referee.churn
    with stage.full_disk():
        refusals = churn.refusals["store"]
        turn.bite("the store to fail", lambda: churn.refusals["store"] > refusals)
        turn.end_two()
        if restart:
            ends = churn.refusals["unconfirmed"]
            turn.bite("an end to be answered", lambda: churn.refusals["unconfirmed"] > ends)
            with turn.without(stage.lab.controller):
                stage.top_up_disk()
            turn.referee.settle()
        yield


def clock(turn: Turn, *, seconds: int, restart: bool) -> Fault:
    stage = turn.referee.stage
    if restart:
        with turn.without(stage.lab.controller):
            stage.step_clock(seconds)
            yield
    else:
        stage.step_clock(seconds)
        yield


class Kind(NamedTuple):
    strike: Callable[[Turn], Fault]
    # How often it is drawn, beside the others.
    weight: int
    # The parts that it needs to itself. Two faults that name the same one do not overlap.
    parts: str = ""
    # Whether it must be the first of its round.
    opens: bool = False
    needs: str | None = None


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
    "shared_deadline": Kind(shared_deadline, 6, "crowd", opens=True),
    "mass_hold": Kind(mass_hold, 3, "crowd", opens=True),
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


def _entries() -> list[Entry]:
    return wait_for("the switch's table", read_table).entries


def _sleep_until(moment: float) -> None:
    time.sleep(max(0.0, moment - monotonic()))
