"""A shunt, and the entries that make it happen."""

from dataclasses import dataclass, field
from typing import NamedTuple

from spillway.api.messages import Action, Flow, Prefix, ShuntRequest
from spillway.api.values import IPAddress
from spillway.model.topology import DomainConfig
from spillway.util.clock import Uptime


class Key(NamedTuple):
    """Ids are scoped to the client that chose them."""

    client: str
    id: str

    def __str__(self) -> str:
        return f"{self.client}/{self.id}"


@dataclass(frozen=True)
class Shunt:
    key: Key
    request: ShuntRequest
    domain: str
    # The group that saw the connection open also sees it close, unless it goes out of service.
    sensor_group: str | None
    requested_at: float
    # Seconds from `requested_at`; None for a permanent block.
    lifetime: float | None
    idle_timeout: float | None
    installed_at: float | None = None
    # A bypass that became a whitelist, for want of a firewall. It stays one if a firewall comes.
    downgraded: bool = False
    # Its domain was observe-only, so it was recorded and never installed.
    observed: bool = False
    # `requested_at`, by a clock that cannot be stepped.
    requested_uptime: Uptime | None = None

    @property
    def action(self) -> Action:
        return Action.WHITELIST if self.downgraded else self.request.action

    @property
    def watched_hosts(self) -> list[IPAddress]:
        """The ends of the control channel that it rests on, if a sensor reads one for it."""
        request = self.request
        if not request.watched or request.feed or isinstance(request.match, Prefix):
            return []
        return request.watched_hosts or [request.match.orig_h, request.match.resp_h]


class End(NamedTuple):
    host: IPAddress
    port: int | None


def ends_of(flow: Flow, domain: DomainConfig) -> tuple[End, End]:
    """A flow's two ends, a local one first."""
    orig, resp = End(flow.orig_h, flow.orig_p), End(flow.resp_h, flow.resp_p)
    return (orig, resp) if domain.is_local(orig.host) else (resp, orig)


def action_in(domain: DomainConfig, asked: Action) -> Action:
    """Where there is no firewall to skip, a bypass is a whitelist."""
    return Action.WHITELIST if asked is Action.BYPASS and not domain.firewalls else asked


@dataclass(slots=True)
class ByteCounters:
    """A shunt's bytes, and the reading of each entry's counter that they include."""

    bytes_out: int = 0
    bytes_in: int = 0
    # False if the switch may have carried bytes that were never read.
    complete: bool = True
    readings: dict[int, int] = field(default_factory=dict)


@dataclass(frozen=True)
class ShuntRecord:
    key: Key
    # None for an id that was revoked before it was requested.
    shunt: Shunt | None
    meter: ByteCounters
    ended_at: float | None = None
    end_reason: str = ""
    warning: str = ""
