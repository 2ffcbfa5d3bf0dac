"""The faults. Each returns once its cause is over, and leaves the recovery to Spillway."""

import random
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import NamedTuple

from spillway.api.client import Client
from spillway.api.messages import Action
from spillway_lab.bench.faults.churn import LONG
from spillway_lab.bench.faults.ledger import number_of
from spillway_lab.bench.faults.reading import Entry, ofctl, read_table
from spillway_lab.bench.faults.referee import Referee
from spillway_lab.bench.faults.stage import SWITCH_TIMEOUT
from spillway_lab.lab import FOLDER
from spillway_lab.processes import Daemon, wait_for
from spillway_lab.requirements import LabError

# Longer than any lifetime, so that a deadline judged by the wall clock is plainly wrong.
_STEP = int(2 * LONG)
_FOREIGN = "0xf111"


class Turn(NamedTuple):
    referee: Referee
    chance: random.Random
    # The most seconds for which a part stays away.
    longest: float

    def linger(self) -> None:
        """Mostly a moment, and now and then long enough for deadlines to pass."""
        time.sleep(self.longest * self.chance.random() ** 3)

    @contextmanager
    def without(self, daemon: Daemon) -> Iterator[None]:
        daemon.stop(self.chance.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM]))
        yield
        daemon.start()


def controller(turn: Turn) -> None:
    with turn.without(turn.referee.stage.lab.controller):
        turn.linger()


def bridge(turn: Turn) -> None:
    with turn.without(turn.referee.stage.lab.bridge):
        turn.linger()


def zeek(turn: Turn) -> None:
    lab = turn.referee.stage.lab
    with turn.without(lab.zeek):
        # What this Zeek wanted, the next does not.
        (FOLDER / "spillway.log").unlink(missing_ok=True)
        turn.linger()
    lab.zeek.wait_until("Zeek to listen", partial(lab.zeek.has_said, "listening on"))


def switch(turn: Turn) -> None:
    turn.referee.excuse_gaps()
    with turn.without(turn.referee.stage.lab.ovs.switch):
        turn.linger()


def stall(turn: Turn) -> None:
    """For less than the controller's patience, or for more."""
    flowing = turn.referee.stage.relay.flowing
    flowing.clear()
    time.sleep(turn.chance.uniform(0.5, SWITCH_TIMEOUT + turn.longest / 2))
    flowing.set()


def poor_switch(turn: Turn) -> None:
    """A poor switch takes the good one's place, and is judged; then the good one is back."""
    referee, stage = turn.referee, turn.referee.stage
    referee.excuse_gaps()
    refusals = referee.churn.refusals["switch_error"]
    stage.relay.poor = True
    referee.wait(
        "a bypass to be refused for its TCP flags",
        lambda: referee.churn.refusals["switch_error"] > refusals,
    )
    with ExitStack() as small:
        with turn.without(stage.lab.controller):
            stage.configure(tcp_flags=False)
            # All but the bypasses fit, and half of those, which now take half as many entries.
            entries = _entries()
            size = len(entries) - sum(map(_is_bypass, entries)) * 3 // 4
            small.enter_context(stage.table_of(size))
            ofctl("del-flows")
        referee.settle()
        turn.linger()
    with turn.without(stage.lab.controller):
        stage.relay.poor = False
        stage.configure(tcp_flags=True)


def full_table(turn: Turn) -> None:
    """Another program takes all the room, and then that of a block. The block must come back."""
    referee = turn.referee
    referee.excuse_gaps()
    refusals = referee.churn.refusals["table_full"]

    def crowd_in(*first: str) -> None:
        fill = (f"add cookie={_FOREIGN},priority=1,udp,tp_dst={n},actions=drop" for n in range(200))
        # It ends in the switch's refusal.
        with suppress(LabError):
            ofctl("add-flows", "-", stdin="\n".join([*first, *fill]))

    def is_refusing() -> bool:
        crowd_in()
        time.sleep(0.2)
        return referee.churn.refusals["table_full"] > refusals

    victim = turn.chance.choice(referee.churn.lasting(Action.BLOCK))
    with referee.stage.table_of(len(_entries())):
        referee.wait("a request to be refused", is_refusing)
        crowd_in(*(f"delete ip,{side}={victim.remote}" for side in ("nw_src", "nw_dst")))
        referee.settle(foreign=_FOREIGN)
        ofctl("del-flows", f"cookie={_FOREIGN}/-1")


def deleted(turn: Turn) -> None:
    turn.referee.excuse_gaps()
    entries = _entries()
    some = turn.chance.sample(entries, turn.chance.choice([1, 10, len(entries)]))
    ofctl("add-flows", "-", stdin="\n".join(f"delete cookie={e.cookie}/-1" for e in some))


def altered(turn: Turn) -> None:
    """Each under its own cookie: other actions, no timeout, another priority, a second match."""
    turn.referee.excuse_gaps()
    churn, entries = turn.referee.churn, _entries()

    def one_of(action: Action) -> Entry:
        numbers = {account.number for account in churn.lasting(action)}
        return turn.chance.choice([e for e in entries if number_of(e) in numbers] or entries)

    default = turn.chance.choice([entry for entry in entries if entry.priority < 4000])
    opened, sunk, endless = one_of(Action.BLOCK), one_of(Action.BLOCK), one_of(Action.BYPASS)
    steps = [
        f"add {default._replace(actions='drop')}",
        f"add {opened._replace(actions='output:7')}",
        f"add {endless}",
        f"delete cookie={sunk.cookie}/-1",
        f"add {sunk._replace(priority=1)}",
        f"add {default._replace(match='udp,tp_dst=9')}",
    ]
    ofctl("add-flows", "-", stdin="\n".join(steps))


def full_disk(turn: Turn, *, restart: bool) -> None:
    """Until a request is refused for it and a shunt has been revoked."""
    referee, stage, churn = turn.referee, turn.referee.stage, turn.referee.churn
    with stage.full_disk():
        refusals = churn.refusals["store"]
        referee.wait("the store to fail", lambda: churn.refusals["store"] > refusals)
        revokes = churn.answers["revoke"]
        churn.revokes_owed = 2
        referee.wait("revokes", lambda: churn.answers["revoke"] >= revokes + 2)
        turn.linger()
        if restart:
            with turn.without(stage.lab.controller):
                stage.top_up_disk()
            referee.settle()


def clock(turn: Turn, *, seconds: int, restart: bool) -> None:
    stage = turn.referee.stage
    if restart:
        with turn.without(stage.lab.controller):
            stage.step_clock(seconds)
    else:
        stage.step_clock(seconds)
    since = time.time() + stage.clock_offset
    turn.referee.settle()

    def has_stepped() -> bool:
        time.sleep(0.2)
        times = (shunt.installed_at for shunt in stage.lab.api(Client.shunts))
        return any(since <= at <= time.time() + stage.clock_offset for at in times)

    turn.referee.wait("a shunt that is stamped by the stepped clock", has_stepped)


class Kind(NamedTuple):
    strike: Callable[[Turn], None]
    # How often it is drawn, beside the others.
    weight: int
    needs: str | None = None


KINDS = {
    "controller": Kind(controller, 6),
    "bridge": Kind(bridge, 6, "Zeek"),
    "zeek": Kind(zeek, 6, "Zeek"),
    "switch": Kind(switch, 6),
    "poor_switch": Kind(poor_switch, 1),
    "stall": Kind(stall, 2),
    "full_table": Kind(full_table, 1),
    "deleted": Kind(deleted, 1),
    "altered": Kind(altered, 1),
    "full_disk": Kind(partial(full_disk, restart=False), 1),
    "full_disk_restart": Kind(partial(full_disk, restart=True), 1),
    **{
        f"clock_{way}{'_restart' * restart}": Kind(
            partial(clock, seconds=seconds, restart=restart), 1, "libfaketime"
        )
        for restart in (False, True)
        for way, seconds in (("back", -_STEP), ("forward", _STEP))
    },
}


def _entries() -> list[Entry]:
    return wait_for("the switch's table", read_table).entries


def _is_bypass(entry: Entry) -> bool:
    return 4000 <= entry.priority < 5000
