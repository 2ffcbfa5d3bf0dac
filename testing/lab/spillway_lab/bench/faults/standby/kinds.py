"""The faults that a site with a standby must survive. Each lasts while its context is open."""

import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import NamedTuple

from spillway.api.standby import HandoverRequest
from spillway_lab import etcd
from spillway_lab.lab import OPENFLOW_PORT
from spillway_lab.processes import Daemon
from spillway_lab.standby import Controller, StandbyLab, paused

Fault = AbstractContextManager[None]


@contextmanager
def _killed(daemon: Daemon) -> Iterator[None]:
    daemon.stop()
    yield
    daemon.start()


def _killed_leader(_lab: StandbyLab, leader: Controller, _rng: random.Random) -> Fault:
    return _killed(leader.daemon)


@contextmanager
def _killed_host(lab: StandbyLab, leader: Controller, _rng: random.Random) -> Iterator[None]:
    """Kill the leader together with etcd's own, as when one host has both."""
    with _killed(lab.etcd.leader()), _killed(leader.daemon):
        yield


def _paused_leader(_lab: StandbyLab, leader: Controller, _rng: random.Random) -> Fault:
    return paused(leader.daemon)


def _cut_from_etcd(_lab: StandbyLab, leader: Controller, _rng: random.Random) -> Fault:
    return leader.cut_from(etcd.PORT)


def _cut_from_switch(_lab: StandbyLab, leader: Controller, _rng: random.Random) -> Fault:
    return leader.cut_from(OPENFLOW_PORT)


@contextmanager
def _cut_from_both(_lab: StandbyLab, leader: Controller, _rng: random.Random) -> Iterator[None]:
    with leader.cut_from(etcd.PORT), leader.cut_from(OPENFLOW_PORT):
        yield


@contextmanager
def _lost_quorum(lab: StandbyLab, _leader: Controller, rng: random.Random) -> Iterator[None]:
    with ExitStack() as stack:
        for member in rng.sample(lab.etcd.members, 2):
            stack.enter_context(rng.choice([_killed, paused])(member))
        yield


@contextmanager
def _handover(lab: StandbyLab, _leader: Controller, _rng: random.Random) -> Iterator[None]:
    lab.api(lambda api: api.hand_over(HandoverRequest()))
    yield


class Kind(NamedTuple):
    inject: Callable[[StandbyLab, Controller, random.Random], Fault]
    # Whether the standby must take over while the fault lasts.
    replaces_leader: bool = True


KINDS = {
    "killed_leader": Kind(_killed_leader),
    "killed_host": Kind(_killed_host),
    "paused_leader": Kind(_paused_leader),
    "cut_from_etcd": Kind(_cut_from_etcd),
    "cut_from_switch": Kind(_cut_from_switch),
    "cut_from_both": Kind(_cut_from_both),
    "lost_quorum": Kind(_lost_quorum, replaces_leader=False),
    "handover": Kind(_handover),
}
