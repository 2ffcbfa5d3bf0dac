"""What members say to each other about held connections: datagrams, each with an HMAC."""

import hmac
import struct
import time
from collections.abc import Sequence
from typing import NamedTuple

from spillway_firewall.connections import TCP, Key

PORT = 3781

_STATE, _ACKNOWLEDGEMENT = 1, 2
_HEAD = struct.Struct("!BQ")
# By the length of the addresses, which comes first.
_ITEMS = {size: struct.Struct(f"!B{size}sH{size}sHI") for size in (4, 16)}
_TAG = 16

# A connection, and its mark.
Item = tuple[Key, int]


class Datagram(NamedTuple):
    number: int
    # None in the acknowledgement of the datagram with this number.
    items: list[Item] | None


class Codec:
    def __init__(self, address: str, secret: str) -> None:
        self.secret = secret
        self._address = address
        # From the clock, so that it goes on rising after a restart.
        self._number = time.time_ns()
        self._latest: dict[str, int] = {}

    def state(self, items: Sequence[Item]) -> tuple[int, bytes]:
        self._number += 1
        body = (_ITEMS[len(key.src)].pack(len(key.src), *key[1:], mark) for key, mark in items)
        return self._number, self._sign(_HEAD.pack(_STATE, self._number) + b"".join(body))

    def acknowledgement(self, number: int) -> bytes:
        return self._sign(_HEAD.pack(_ACKNOWLEDGEMENT, number))

    def read(self, data: bytes, sender: str) -> Datagram | None:
        """None for what is forged, garbled or replayed."""
        body, tag = data[:-_TAG], data[-_TAG:]
        if not hmac.compare_digest(tag, self._tag(sender, body)):
            return None
        try:
            kind, number = _HEAD.unpack_from(body)
            if kind == _ACKNOWLEDGEMENT:
                return Datagram(number, None)
            items, at = [], _HEAD.size
            while at < len(body):
                size, src, src_port, dst, dst_port, mark = _ITEMS[body[at]].unpack_from(body, at)
                items.append((Key(TCP, src, src_port, dst, dst_port), mark))
                at += _ITEMS[size].size
        except (struct.error, KeyError):
            return None
        if number <= self._latest.get(sender, 0):
            return None
        self._latest[sender] = number
        return Datagram(number, items)

    def _sign(self, body: bytes) -> bytes:
        return body + self._tag(self._address, body)

    def _tag(self, sender: str, body: bytes) -> bytes:
        return hmac.digest(self.secret.encode(), f"{sender} ".encode() + body, "sha256")[:_TAG]
