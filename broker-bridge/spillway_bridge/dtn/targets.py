"""Track the address to which each server process connects for data, reported or not.

The client chooses that address. If it gives the same one to a reported session and to an unreported
one, Zeek would attribute the connections of both to the reported session.
"""

import re
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address

from spillway.api.values import IPAddress
from spillway_bridge.dtn.records import Kind, Record

# None stands for an address that cannot be parsed, which may equal any other.
Target = tuple[IPAddress, int] | None

MAX_PROCESSES = 16384
_PORT_COMMAND = re.compile(r"\s*(?:(?:PORT|EPRT|SPOR)\b(.*)|(?:GET|PUT)\b.*?\bport\s*=(.*))", re.I)
_ANY = frozenset[Target]([None])


class Targets:
    def __init__(self) -> None:
        # The key is the process id. A target counts only once the server has accepted it.
        self._requested: dict[int, frozenset[Target]] = {}
        self._accepted: dict[int, frozenset[Target]] = {}

    def note(self, record: Record) -> list[int]:
        """Record any target that this record names or accepts.

        If its process may now connect, return the other processes that have the same target.
        """
        pid = int(record.text) if record.kind is Kind.REAPED else record.pid
        if record.kind in (Kind.LISTENING, Kind.CLOSED, Kind.REAPED):
            self._requested.pop(pid, None)
            self._accepted.pop(pid, None)
        elif record.kind is Kind.COMMAND and (command := _PORT_COMMAND.match(record.text)):
            words = (command[1] or command[2] or "").rstrip("; ").split()
            _put(self._requested, pid, frozenset(map(_parse, words)) if words else _ANY)
        elif record.kind is Kind.REPLY and not record.text.startswith("11"):
            requested = self._requested.pop(pid, None)
            if record.text[0] in "12" and (own := requested or self._accepted.get(pid)):
                _put(self._accepted, pid, own)
                return [
                    other
                    for other, theirs in self._accepted.items()
                    if other != pid and (None in own or None in theirs or own & theirs)
                ]
        return []


def _put(table: dict[int, frozenset[Target]], pid: int, targets: frozenset[Target]) -> None:
    table.pop(pid, None)
    if len(table) >= MAX_PROCESSES:
        del table[next(iter(table))]
    table[pid] = targets


def _parse(word: str) -> Target:
    with suppress(ValueError):
        if re.fullmatch(r"[0-9]{1,3}(,[0-9]{1,3}){5}", word):
            six = bytes(map(int, word.split(",")))
            return IPv4Address(six[:4]), int.from_bytes(six[4:])
        found = re.fullmatch(r"\|([12])\|([0-9A-Fa-f:.]+)\|([0-9]{1,5})\|", word)
        if found and (port := int(found[3])) < 65536:
            if found[1] == "1":
                return IPv4Address(found[2]), port
            address = IPv6Address(found[2])
            return address.ipv4_mapped or address, port
    return None
