"""Where each of the server's processes connects for data, whether or not it is reported.

A client chooses that address. If it gives the same one to a session that is reported and to one
that is not, Zeek would take the connections of both for the first's.
"""

import re
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address

from spillway.api.values import IPAddress
from spillway_bridge.dtn.records import Kind, Record

# None is an address that cannot be read, and so may be any.
Target = tuple[IPAddress, int] | None

MAX_PROCESSES = 16384
_NAMING = re.compile(r"\s*(?:(?:PORT|EPRT|SPOR)\b(.*)|(?:GET|PUT)\b.*?\bport\s*=(.*))", re.I)
_ANY = frozenset[Target]([None])


class Targets:
    def __init__(self) -> None:
        # By process. A target counts once the server has accepted it.
        self._asked: dict[int, frozenset[Target]] = {}
        self._accepted: dict[int, frozenset[Target]] = {}

    def note(self, record: Record) -> list[int]:
        """Returns the other processes that share a target with this one, if it may now connect."""
        pid = int(record.text) if record.kind is Kind.REAPED else record.pid
        if record.kind in (Kind.LISTENING, Kind.CLOSED, Kind.REAPED):
            self._asked.pop(pid, None)
            self._accepted.pop(pid, None)
        elif record.kind is Kind.COMMAND and (naming := _NAMING.match(record.text)):
            words = (naming[1] or naming[2] or "").rstrip("; ").split()
            _put(self._asked, pid, frozenset(map(_parse, words)) if words else _ANY)
        elif record.kind is Kind.REPLY and not record.text.startswith("11"):
            asked = self._asked.pop(pid, None)
            if record.text[0] in "12" and (own := asked or self._accepted.get(pid)):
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
