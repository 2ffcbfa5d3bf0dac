"""OpenFlow 1.3 requests, made from what os-ken made of another of the same shape.

os-ken takes a fifth of a millisecond over an entry, and shunts differ only in a few fixed places.
"""

import struct
from collections.abc import Callable
from typing import NamedTuple

from os_ken.ofproto import ofproto_v1_3 as ofp

from spillway.core.entries import Entry

MAX_SHAPES = 4096

# The transaction id and the cookie; the hard timeout and the priority; the match's length.
_IDS, _IDS_AT = struct.Struct("!IQ"), 4
_TERMS, _TERMS_AT = struct.Struct("!HH"), 28
_MATCH_AT = 48
_FIELD = struct.Struct("!HBB")
_PARTS = {
    ofp.OFPXMT_OFB_IPV4_SRC: "src",
    ofp.OFPXMT_OFB_IPV6_SRC: "src",
    ofp.OFPXMT_OFB_IPV4_DST: "dst",
    ofp.OFPXMT_OFB_IPV6_DST: "dst",
    ofp.OFPXMT_OFB_TCP_SRC: "src_port",
    ofp.OFPXMT_OFB_UDP_SRC: "src_port",
    ofp.OFPXMT_OFB_TCP_DST: "dst_port",
    ofp.OFPXMT_OFB_UDP_DST: "dst_port",
}


class Stencil:
    """For requests that differ only in their transaction id and their cookie."""

    _SAMPLE = b"a cookie"

    def __init__(self, encode: Callable[[int, int], bytes]) -> None:
        before, self._after = encode(0, int.from_bytes(self._SAMPLE)).split(self._SAMPLE)
        self._start, self._between = before[:_IDS_AT], before[_IDS_AT + 4 :]

    def fill(self, xid: int, cookie: int) -> bytes:
        return self._start + xid.to_bytes(4) + self._between + cookie.to_bytes(8) + self._after


class _Template(NamedTuple):
    message: bytes
    # Where each of the match's addresses and ports is.
    places: dict[str, int]


class Templates:
    def __init__(self, encode: Callable[[int, Entry, int], bytes]) -> None:
        self._encode = encode
        self._templates: dict[object, _Template] = {}

    def add(self, xid: int, entry: Entry, hard_timeout: int) -> bytes:
        if (template := self._templates.get(shape := _shape(entry))) is None:
            if len(self._templates) >= MAX_SHAPES:
                self._templates.clear()
            encoded = self._encode(xid, entry, hard_timeout)
            self._templates[shape] = template = _Template(encoded, _places(encoded))
        message = bytearray(template.message)
        _IDS.pack_into(message, _IDS_AT, xid, entry.cookie)
        _TERMS.pack_into(message, _TERMS_AT, hard_timeout, entry.priority)
        for part, at in template.places.items():
            value = getattr(entry.match, part)
            packed = value.to_bytes(2) if isinstance(value, int) else value.network_address.packed
            message[at : at + len(packed)] = packed
        return bytes(message)


def _shape(entry: Entry) -> object:
    match = entry.match
    return (
        entry.outputs,
        (match.in_port, match.multicast, match.eth_type, match.proto),
        (match.icmpv6_type, match.tcp_flags, match.src_port_mask, match.dst_port_mask),
        (match.src and match.src.prefixlen, match.dst and match.dst.prefixlen),
        (match.src_port is None, match.dst_port is None),
    )


def _places(message: bytes) -> dict[str, int]:
    (length,) = struct.unpack_from("!2xH", message, _MATCH_AT)
    places, at = {}, _MATCH_AT + 4
    while at < _MATCH_AT + length:
        kind, field, size = _FIELD.unpack_from(message, at)
        if kind == ofp.OFPXMC_OPENFLOW_BASIC and field >> 1 in _PARTS:
            places[_PARTS[field >> 1]] = at + _FIELD.size
        at += _FIELD.size + size
    return places
