"""Numbered probes, which show from which members replication arrives, and since when.

A probe is a conntrack entry that no traffic can match, with its number in its mark. It therefore
takes the same path as a connection: the kernel's event, the sender's conntrackd, the link, and the
receiver's conntrackd.
"""

import random
from collections.abc import Iterable
from ipaddress import ip_address

from spillway.api.firewall import ProbeRun, Probes
from spillway.api.values import IPAddress
from spillway_firewall.cluster.conntrackd import GROUP
from spillway_firewall.connections import UDP, Key
from spillway_firewall.conntrack import Conntrack

# Each member uses this many entries in turn, so that a slow reader misses no number.
_ENTRIES = 16
_TIMEOUT = 30
_DESTINATION = ip_address(GROUP).packed


class Prober:
    def __init__(self, conntrack: Conntrack) -> None:
        # This is the number of the probe that was sent just before the last complete resend.
        self.resent_from = 0
        self._conntrack = conntrack
        # The first number is random, so that an earlier agent's probes are not taken for ours.
        self._sent = random.randrange(1, 1 << 31)
        self._seen: dict[IPAddress, set[int]] = {}
        self._runs: dict[IPAddress, ProbeRun] = {}

    def report(self) -> Probes:
        return Probes(sent=self._sent, resent_from=self.resent_from, runs=[*self._runs.values()])

    def send(self, address: IPAddress) -> int:
        self._sent += 1
        self._conntrack.put(_key(address, self._sent), self._sent, _TIMEOUT)
        return self._sent

    def read(self, members: Iterable[IPAddress]) -> None:
        before, self._seen = self._seen, {member: self._numbers_of(member) for member in members}
        self._runs = {member: run for member, run in self._runs.items() if member in self._seen}
        for member, numbers in self._seen.items():
            # The first reading of a member is ignored, because its probes may be old.
            for number in sorted(numbers - before.get(member, numbers)):
                run = self._runs.get(member)
                first = run.first if run and run.last + 1 == number else number
                self._runs[member] = ProbeRun(member=member, first=first, last=number)

    def _numbers_of(self, member: IPAddress) -> set[int]:
        entries = (self._conntrack.get(_key(member, number)) for number in range(_ENTRIES))
        return {entry.mark for entry in entries if entry}


def is_probe(key: Key) -> bool:
    return key.dst == _DESTINATION


def _key(member: IPAddress, number: int) -> Key:
    """Return a probe's key.

    The member's address is encoded in the ports, because conntrackd ignores entries that have its
    own address.
    """
    high, low = divmod(int(member) & 0xFFFFFFFF, 1 << 16)
    return Key(UDP, (1 + number % _ENTRIES).to_bytes(4), high, _DESTINATION, low)
