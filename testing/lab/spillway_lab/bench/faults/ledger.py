"""What the benchmark has asked for and been told, by its own clock."""

import math
from dataclasses import dataclass, replace
from ipaddress import IPv4Address

from spillway.api.messages import Action, ShuntRequest
from spillway_lab.bench.faults.reading import Entry
from spillway_lab.network import DTN, REMOTE

# No host has these addresses. Each shunt has one of the remote ones to itself.
_LOCAL, _REMOTES = "192.0.2.50", IPv4Address("198.18.0.0")
_LOCAL_PORT, _REMOTE_PORT = 41000, 50000
MAX_SHUNTS = 2**17
# The lab's cabling.
_NODE, _CAMPUS, _WAN, _SENSOR = 1, 2, 3, 6


@dataclass(frozen=True)
class Account:
    """One shunt. The controller acts between a question and its answer, so times have bounds."""

    number: int
    action: Action
    # Its entries must be there until the first time, and should be gone by the second.
    kept_until: float = -math.inf
    ends_by: float = math.inf
    # Like `ends_by`, but moved also by what was refused, and not by an unconfirmed revoke:
    # while a fault lasts, the switch may have heard of the one and not of the other.
    limit: float = math.inf
    # Whether a question is open.
    busy: bool = True

    @property
    def id(self) -> str:
        return f"{self.action}-{self.number}"

    @property
    def remote(self) -> str:
        return str(_REMOTES + self.number)

    def request(self, lifetime: float) -> ShuntRequest:
        match: dict[str, object] = {"prefix": self.remote}
        if self.action is Action.BYPASS:
            match = {"proto": "tcp", "orig_h": _LOCAL, "orig_p": _LOCAL_PORT}
            match |= {"resp_h": self.remote, "resp_p": _REMOTE_PORT}
        # Nothing is sent through these, and they must not end for that.
        times = {"lifetime": lifetime, "idle_timeout": 86400}
        return ShuntRequest.model_validate(
            {"action": self.action, "match": match}
            | ({"permanent": True} if lifetime == math.inf else times)
        )

    def rules(self, *, tcp_flags: bool) -> set[str]:
        """What docs/controller.md says that the switch must hold for it."""
        if self.action is Action.BLOCK:
            return {
                f"ip,in_port={port},{side}={self.remote} actions=drop"
                for port in (_NODE, _CAMPUS, _WAN)
                for side in ("nw_src", "nw_dst")
            }
        return _bypass((_LOCAL, _LOCAL_PORT), (self.remote, _REMOTE_PORT), tcp_flags)

    def asked(self) -> "Account":
        return replace(self, busy=True, limit=math.inf)

    def granted(self, lifetime: float, sent: float, answered: float) -> "Account":
        end = answered + lifetime
        return replace(self, kept_until=sent + lifetime, ends_by=end, limit=end, busy=False)

    def refused(self, lifetime: float, answered: float) -> "Account":
        """Of the account as it was before the question."""
        if self.kept_until == -math.inf:
            return replace(self, ends_by=-math.inf, limit=answered + lifetime, busy=False)
        return replace(self, limit=max(self.limit, answered + lifetime), busy=False)

    def revoking(self) -> "Account":
        return replace(self, kept_until=-math.inf, busy=True)

    def ended(self, answered: float, *, confirmed: bool) -> "Account":
        limit = min(self.limit, answered) if confirmed else self.limit
        return replace(self, kept_until=-math.inf, ends_by=-math.inf, limit=limit, busy=False)


def number_of(entry: Entry) -> int | None:
    """That of the account which an entry belongs to, by its addresses."""
    for side in ("nw_src", "nw_dst"):
        address = entry.field(side)
        if address and "/" not in address:
            number = int(IPv4Address(address)) - int(_REMOTES)
            if 0 <= number < MAX_SHUNTS:
                return number
    return None


def download_port(entry: Entry) -> int | None:
    """The remote host's port, if the entry is for a transfer from the lab's node."""
    ends = entry.field("nw_src") or "", entry.field("nw_dst") or ""
    port = {(DTN.ipv4, REMOTE.ipv4): "tp_dst", (REMOTE.ipv4, DTN.ipv4): "tp_src"}.get(ends)
    number = entry.field(port) if port else None
    return int(number) if number else None


def download_rules(node_port: int | None, port: int, *, tcp_flags: bool) -> set[str]:
    return _bypass((DTN.ipv4, node_port), (REMOTE.ipv4, port), tcp_flags)


def _bypass(
    local: tuple[str, int | None], remote: tuple[str, int | None], tcp_flags: bool
) -> set[str]:
    rules = set()
    for into, out, src, dst in ((_NODE, _WAN, local, remote), (_WAN, _NODE, remote, local)):
        match = f"tcp,in_port={into},nw_src={src[0]},nw_dst={dst[0]}"
        match += "".join(f",{k}={p}" for k, p in (("tp_src", src[1]), ("tp_dst", dst[1])) if p)
        if tcp_flags:
            rules.add(f"{match},tcp_flags=-fin-syn-rst+ack actions=output:{out}")
            rules.add(f"{match},tcp_flags=-syn actions=output:{out},output:{_SENSOR}")
        else:
            rules.add(f"{match} actions=output:{out}")
    return rules
