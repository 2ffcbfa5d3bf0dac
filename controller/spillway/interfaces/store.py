"""Decide whether a file is a sound store, on a connection that cannot change it."""

from dataclasses import dataclass

from pydantic import BaseModel

from spillway.api.values import Network
from spillway.model.assignment import Coverage
from spillway.model.shunt import Key


class StoreError(Exception):
    pass


# As an audit row's `domains`: the event concerns every domain.
EVERY_DOMAIN = ("*",)


@dataclass(frozen=True)
class SensorRecord:
    name: str
    coverage: Coverage
    # When an address last changed its group.
    moved_at: float
    drained: list[str]
    # The sensors that have reported a load, and so are missed if they stop.
    reporting: list[str]


class ClusterRecord(BaseModel):
    name: str
    # Each slot's seat, and each seat's member.
    slots: dict[Network, int]
    members: dict[int, str]
    drained: list[str]
    # An operator's number of active members, and the config's at that time.
    resized: tuple[int, int] | None


@dataclass(frozen=True)
class Audit:
    at: float
    # The token's name, or None where the controller acted by itself.
    actor: str | None
    event: str
    detail: str
    # Whose tokens may read it. With none, only tokens that have no `domains` may.
    domains: tuple[str, ...] = ()
    # The shunt that it is about, unless it is saved together with that.
    key: Key | None = None
