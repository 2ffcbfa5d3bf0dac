"""Encode the flow-mods of OpenFlow 1.3 quickly.

os-ken takes 0.2 ms to encode an entry, yet entries of one shape differ only at a few fixed offsets.
So os-ken encodes the first entry of each shape, and later ones are patched into a copy of that.
"""

import struct
from collections.abc import Callable
from typing import ClassVar, NamedTuple

from os_ken.ofproto import ofproto_v1_3 as ofp

from spillway.backends.openflow.actions import Group, Outputs, Rewrite
from spillway.backends.openflow.codec import EVERY_BIT, padded
from spillway.backends.openflow.entries import Entry, Match

MAX_SHAPES = 4096

# The transaction id and the cookie.
_IDS, _IDS_AT = struct.Struct("!IQ"), 4
# The cookie's mask, the table and the command.
_COMMAND, _COMMAND_AT = struct.Struct("!QBB"), 16
# The hard timeout and the priority.
_TIMEOUT, _TIMEOUT_AT = struct.Struct("!HH"), 28
# A delete's filters by output port and by group.
_FILTERS_AT, _NO_FILTERS = 36, struct.pack("!II", ofp.OFPP_ANY, ofp.OFPG_ANY)
_MATCH_AT = 48
_FIELD = struct.Struct("!HBB")
_NUMBERS = {
    ofp.OFPXMT_OFB_IN_PORT: "in_port",
    ofp.OFPXMT_OFB_TCP_SRC: "src_port",
    ofp.OFPXMT_OFB_UDP_SRC: "src_port",
    ofp.OFPXMT_OFB_TCP_DST: "dst_port",
    ofp.OFPXMT_OFB_UDP_DST: "dst_port",
}
_PREFIXES = {
    ofp.OFPXMT_OFB_IPV4_SRC: "src",
    ofp.OFPXMT_OFB_IPV6_SRC: "src",
    ofp.OFPXMT_OFB_IPV4_DST: "dst",
    ofp.OFPXMT_OFB_IPV6_DST: "dst",
}


class _Template(NamedTuple):
    message: bytes
    # The name, offset and size of each number in the match.
    numbers: list[tuple[str, int, int]]
    # The name and offset of each prefix in the match, and whether a mask follows it.
    prefixes: list[tuple[str, int, bool]]
    # The offset of each action's port or group.
    outputs: list[int]


class Templates:
    """Encodes additions and deletes. All connections share the templates, up to `MAX_SHAPES`."""

    _templates: ClassVar[dict[object, _Template]] = {}

    def __init__(self, encode: Callable[[int, Entry, int], bytes]) -> None:
        self._encode = encode

    def add(self, xid: int, table: int, entry: Entry, hard_timeout: int) -> bytes:
        message = self._fill(entry.match, entry.outputs)
        _IDS.pack_into(message, _IDS_AT, xid, entry.cookie)
        _COMMAND.pack_into(message, _COMMAND_AT, 0, table, ofp.OFPFC_ADD)
        _TIMEOUT.pack_into(message, _TIMEOUT_AT, hard_timeout, entry.priority)
        return bytes(message)

    def delete(self, xid: int, table: int, cookie: int, priority: int, match: Match) -> bytes:
        message = self._fill(match, ())
        _IDS.pack_into(message, _IDS_AT, xid, cookie)
        _COMMAND.pack_into(message, _COMMAND_AT, EVERY_BIT, table, ofp.OFPFC_DELETE_STRICT)
        _TIMEOUT.pack_into(message, _TIMEOUT_AT, 0, priority)
        message[_FILTERS_AT : _FILTERS_AT + len(_NO_FILTERS)] = _NO_FILTERS
        return bytes(message)

    def _fill(self, match: Match, outputs: Outputs) -> bytearray:
        if (template := self._templates.get(shape := _shape(match, outputs))) is None:
            if len(self._templates) >= MAX_SHAPES:
                self._templates.clear()
            sample = self._encode(0, Entry(0, match, outputs), 0)
            self._templates[shape] = template = _template_of(sample)
        message = bytearray(template.message)
        for name, at, size in template.numbers:
            message[at : at + size] = getattr(match, name).to_bytes(size)
        for name, at, masked in template.prefixes:
            prefix = getattr(match, name)
            packed = prefix.network_address.packed + (prefix.netmask.packed if masked else b"")
            message[at : at + len(packed)] = packed
        for at, to in zip(template.outputs, outputs, strict=True):
            if isinstance(number := to.id if isinstance(to, Group) else to, int):
                message[at : at + 4] = number.to_bytes(4)
        return message


def _shape(match: Match, outputs: Outputs) -> object:
    """Return a key that is equal for the entries that can share a template."""
    src, dst = match.src, match.dst
    return (
        tuple(each if type(each) is Rewrite else type(each) for each in outputs),
        (match.multicast, match.eth_type, match.proto, match.vlan, match.eth_dst),
        (match.icmpv6_type, match.tcp_flags, match.src_port_mask, match.dst_port_mask),
        (src and src.prefixlen < src.max_prefixlen, dst and dst.prefixlen < dst.max_prefixlen),
        (match.in_port is None, match.src_port is None, match.dst_port is None),
    )


def _template_of(message: bytes) -> _Template:
    """Find the fields that vary in a flow-mod that os-ken has encoded."""
    template = _Template(message, [], [], [])
    (length,) = struct.unpack_from("!2xH", message, _MATCH_AT)
    at = _MATCH_AT + 4
    while at < _MATCH_AT + length:
        kind, field, size = _FIELD.unpack_from(message, at)
        field, masked = divmod(field, 2)
        at += _FIELD.size
        if kind == ofp.OFPXMC_OPENFLOW_BASIC and field in _NUMBERS:
            template.numbers.append((_NUMBERS[field], at, size // 2 if masked else size))
        elif kind == ofp.OFPXMC_OPENFLOW_BASIC and field in _PREFIXES:
            template.prefixes.append((_PREFIXES[field], at, bool(masked)))
        at += size
    at = _MATCH_AT + padded(length) + ofp.OFP_INSTRUCTION_ACTIONS_SIZE
    while at < len(message):
        template.outputs.append(at + 4)
        at += struct.unpack_from("!2xH", message, at)[0]
    return template
