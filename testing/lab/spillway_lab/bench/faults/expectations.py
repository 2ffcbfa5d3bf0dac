"""What the benchmark expects of each shunt, from its requests and the controller's answers.

All times are by the benchmark's own clock.
"""

import math
from collections.abc import Collection, Set
from dataclasses import dataclass, replace
from functools import lru_cache
from ipaddress import IPv4Address, IPv4Network
from typing import Any, NamedTuple

from spillway.api.messages import Action, ShuntRequest
from spillway_lab.bench.faults.borders import Border, Flow
from spillway_lab.bench.faults.table import Entry, field_of
from spillway_lab.network import DTN, REMOTE

# No host answers a probe at these addresses. The local one is among the guide's transfer nodes, and
# a remote one gets at most one bypass and one block in a run.
LOCAL, REMOTES = "192.0.2.11", IPv4Network("198.18.0.0/15")
LOCAL_PORT, REMOTE_PORT = 41000, 50000
MAX_HOSTS = REMOTES.num_addresses


class _SparseRequest(ShuntRequest):
    """Sends only the fields that were given, since an older controller refuses newer ones."""

    def model_dump(self, **options: Any) -> dict[str, Any]:
        return super().model_dump(**options, exclude_unset=True)


class Confirmation(NamedTuple):
    """A statement by the controller that the switch has done something."""

    # The step is "block", "bypass" or "renewal" for a shunt that is in force, and "revoke", "hold"
    # or "end" for one that is gone.
    step: str
    asked: float
    answered: float

    @property
    def is_end(self) -> bool:
        return self.step in ("revoke", "hold", "end")


@dataclass(frozen=True)
class Expectation:
    """What is expected of one shunt.

    Its times are bounds, because the controller acts at an unknown moment between a request and its
    answer.
    """

    host: int
    action: Action
    # Its entries must be there until the first time, and should be gone by the second.
    kept_until: float = -math.inf
    ends_by: float = math.inf
    # This is the latest that its deadline can be. A refused or unanswered request moves it too,
    # because the switch may have received that.
    limit: float = math.inf
    # This is when its end was first confirmed.
    gone_at: float = math.inf
    # This is true while a request is unanswered.
    busy: bool = True

    @property
    def id(self) -> str:
        return f"{self.action}-{self.host}"

    @property
    def remote(self) -> str:
        return str(REMOTES[self.host])

    @property
    def proto(self) -> str:
        return "tcp" if self.host % 4 else "udp"

    @property
    def flow(self) -> Flow:
        return Flow(self.proto, (LOCAL, LOCAL_PORT), (self.remote, REMOTE_PORT))

    def request(self, lifetime: float, policy: str = "") -> ShuntRequest:
        match: dict[str, object] = {"prefix": self.remote}
        if self.action is Action.BYPASS:
            match = {"proto": self.proto, "orig_h": LOCAL, "orig_p": LOCAL_PORT}
            match |= {"resp_h": self.remote, "resp_p": REMOTE_PORT}
        # These shunts carry little traffic, so the idle timeout must not end them.
        times = {"lifetime": lifetime, "idle_timeout": 86400}
        return _SparseRequest.model_validate(
            {"action": self.action, "match": match, "policy": policy}
            | ({"permanent": True} if lifetime == math.inf else times)
        )

    def rules(self, border: Border, found: Collection[str] = ()) -> Set[str]:
        """Return the entries that the switches must have, given the forms that were `found`."""
        if self.action is Action.BLOCK:
            return border.block_rules(self.remote)
        return border.bypass_rules(self.flow, found)

    def renewing(self) -> "Expectation":
        return replace(self, busy=True, limit=math.inf)

    def granted(self, lifetime: float, sent: float, answered: float) -> "Expectation":
        end = answered + lifetime
        return replace(self, kept_until=sent + lifetime, ends_by=end, limit=end, busy=False)

    def refused(self, limit: float) -> "Expectation":
        ends_by = -math.inf if self.kept_until == -math.inf else self.ends_by
        return replace(self, ends_by=ends_by, limit=limit, busy=False)

    def unanswered(self, limit: float) -> "Expectation":
        return replace(self, kept_until=-math.inf, ends_by=limit, limit=limit, busy=False)

    def ending(self) -> "Expectation":
        return replace(self, kept_until=-math.inf, busy=True)

    def ended(self) -> "Expectation":
        return replace(self, kept_until=-math.inf, ends_by=-math.inf, busy=False)

    def gone(self, answered: float) -> "Expectation":
        return replace(self, gone_at=min(self.gone_at, answered))


def owner_of(entry: Entry) -> str | None:
    """Return the id of the shunt that an entry belongs to, by its addresses and ports."""
    return _owner_of(entry.match)


@lru_cache(1 << 15)
def _owner_of(match: str) -> str | None:
    for side in ("nw_src", "nw_dst"):
        address = field_of(match, side)
        if address and "/" not in address:
            host = int(IPv4Address(address)) - int(REMOTES[0])
            if 0 <= host < MAX_HOSTS:
                return f"{Action.BYPASS if LOCAL in match else Action.BLOCK}-{host}"
    return None


def download_port(entry: Entry) -> int | None:
    """Return the remote host's port, if the entry is for a transfer from the lab's node."""
    if REMOTE.ipv4 not in entry.match:
        return None
    ends = entry.field("nw_src") or "", entry.field("nw_dst") or ""
    port = {(DTN.ipv4, REMOTE.ipv4): "tp_dst", (REMOTE.ipv4, DTN.ipv4): "tp_src"}.get(ends)
    number = entry.field(port) if port else None
    return int(number) if number else None


def download_flow(node_port: int | None, port: int) -> Flow:
    return Flow("tcp", (DTN.ipv4, node_port), (REMOTE.ipv4, port), untagged=True)
