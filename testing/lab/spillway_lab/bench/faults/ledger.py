"""What the benchmark has asked for and been told, by its own clock."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from ipaddress import IPv4Address
from typing import Any, NamedTuple

from spillway.api.messages import Action, ShuntRequest
from spillway_lab.bench.faults.reading import Entry, field_of
from spillway_lab.network import DTN, REMOTE

# No host has these addresses. A remote one has at most one bypass and one block, ever.
LOCAL, _REMOTES = "192.0.2.50", IPv4Address("198.18.0.0")
LOCAL_PORT, REMOTE_PORT = 41000, 50000
MAX_HOSTS = 2**17
# The lab's cabling.
NODE, CAMPUS, WAN, _SENSOR = 1, 2, 3, 6


class _SparseRequest(ShuntRequest):
    """Sends only the fields that were given, since an older controller refuses newer ones."""

    def model_dump(self, **options: Any) -> dict[str, Any]:
        return super().model_dump(**options, exclude_unset=True)


class Confirmation(NamedTuple):
    """The controller's word that the switch has done something."""

    # "block", "bypass" or "renewal" for a shunt in force; "revoke", "hold" or "end" for one gone.
    step: str
    asked: float
    answered: float

    @property
    def is_end(self) -> bool:
        return self.step in ("revoke", "hold", "end")


@dataclass(frozen=True)
class Account:
    """One shunt. The controller acts between a question and its answer, so times have bounds."""

    host: int
    action: Action
    # Its entries must be there until the first time, and should be gone by the second.
    kept_until: float = -math.inf
    ends_by: float = math.inf
    # The latest that its deadline can be. What was refused or never answered moves it too, since
    # the switch may have heard of that.
    limit: float = math.inf
    # When its end was first confirmed.
    gone_at: float = math.inf
    # Whether a question is open.
    busy: bool = True

    @property
    def id(self) -> str:
        return f"{self.action}-{self.host}"

    @property
    def remote(self) -> str:
        return str(_REMOTES + self.host)

    @property
    def proto(self) -> str:
        return "tcp" if self.host % 4 else "udp"

    def request(self, lifetime: float, policy: str = "") -> ShuntRequest:
        match: dict[str, object] = {"prefix": self.remote}
        if self.action is Action.BYPASS:
            match = {"proto": self.proto, "orig_h": LOCAL, "orig_p": LOCAL_PORT}
            match |= {"resp_h": self.remote, "resp_p": REMOTE_PORT}
        # Little is sent through these, and they must not end for that.
        times = {"lifetime": lifetime, "idle_timeout": 86400}
        return _SparseRequest.model_validate(
            {"action": self.action, "match": match, "policy": policy}
            | ({"permanent": True} if lifetime == math.inf else times)
        )

    def rules(self, *, tcp_flags: bool = True) -> frozenset[str]:
        """What docs/controller.md says that the switch must hold for it."""
        if self.action is Action.BLOCK:
            return _block(self.host)
        return _bypass(self.proto, (LOCAL, LOCAL_PORT), (self.remote, REMOTE_PORT), tcp_flags)

    def renewing(self) -> "Account":
        return replace(self, busy=True, limit=math.inf)

    def granted(self, lifetime: float, sent: float, answered: float) -> "Account":
        end = answered + lifetime
        return replace(self, kept_until=sent + lifetime, ends_by=end, limit=end, busy=False)

    def refused(self, limit: float) -> "Account":
        ends_by = -math.inf if self.kept_until == -math.inf else self.ends_by
        return replace(self, ends_by=ends_by, limit=limit, busy=False)

    def unanswered(self, limit: float) -> "Account":
        return replace(self, kept_until=-math.inf, ends_by=limit, limit=limit, busy=False)

    def ending(self) -> "Account":
        return replace(self, kept_until=-math.inf, busy=True)

    def ended(self) -> "Account":
        return replace(self, kept_until=-math.inf, ends_by=-math.inf, busy=False)

    def gone(self, answered: float) -> "Account":
        return replace(self, gone_at=min(self.gone_at, answered))


def owner_of(entry: Entry) -> str | None:
    """The id of the account which an entry belongs to, by its addresses and ports."""
    return _owner_of(entry.match)


@lru_cache(1 << 15)
def _owner_of(match: str) -> str | None:
    for side in ("nw_src", "nw_dst"):
        address = field_of(match, side)
        if address and "/" not in address:
            host = int(IPv4Address(address)) - int(_REMOTES)
            if 0 <= host < MAX_HOSTS:
                return f"{Action.BYPASS if LOCAL in match else Action.BLOCK}-{host}"
    return None


def download_port(entry: Entry) -> int | None:
    """The remote host's port, if the entry is for a transfer from the lab's node."""
    if REMOTE.ipv4 not in entry.match:
        return None
    ends = entry.field("nw_src") or "", entry.field("nw_dst") or ""
    port = {(DTN.ipv4, REMOTE.ipv4): "tp_dst", (REMOTE.ipv4, DTN.ipv4): "tp_src"}.get(ends)
    number = entry.field(port) if port else None
    return int(number) if number else None


def download_rules(node_port: int | None, port: int, *, tcp_flags: bool) -> frozenset[str]:
    return _bypass("tcp", (DTN.ipv4, node_port), (REMOTE.ipv4, port), tcp_flags)


@lru_cache(1 << 12)
def _block(host: int) -> frozenset[str]:
    return frozenset(
        f"ip,in_port={port},{side}={_REMOTES + host} actions=drop"
        for port in (NODE, CAMPUS, WAN)
        for side in ("nw_src", "nw_dst")
    )


def _bypass(
    proto: str, local: tuple[str, int | None], remote: tuple[str, int | None], tcp_flags: bool
) -> frozenset[str]:
    rules = set()
    for into, out, src, dst in ((NODE, WAN, local, remote), (WAN, NODE, remote, local)):
        match = f"{proto},in_port={into},nw_src={src[0]},nw_dst={dst[0]}"
        match += "".join(f",{k}={p}" for k, p in (("tp_src", src[1]), ("tp_dst", dst[1])) if p)
        if tcp_flags and proto == "tcp":
            rules.add(f"{match},tcp_flags=-fin-syn-rst+ack actions=output:{out}")
            rules.add(f"{match},tcp_flags=-syn actions=output:{out},output:{_SENSOR}")
        else:
            rules.add(f"{match} actions=output:{out}")
    return frozenset(rules)
