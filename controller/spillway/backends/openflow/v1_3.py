"""The codec for OpenFlow 1.3.

os-ken takes 0.2 ms to encode an entry, yet entries of one shape differ only at a few fixed offsets.
So os-ken encodes the first entry of each shape, and later ones are patched into a copy of that.
"""

import struct
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any, ClassVar, NamedTuple

from os_ken.ofproto import ofproto_v1_3 as ofp
from os_ken.ofproto import ofproto_v1_3_parser as parser

from spillway.backends.openflow.codec import (
    EVERY_BIT,
    TLV,
    Codec,
    Port,
    ProtocolError,
    Slice,
    SwitchError,
    counter,
    padded,
    tlvs,
    unpack,
)
from spillway.backends.openflow.entries import PROTOCOLS, Entry, Group, Match, Output, Place, Row

_GROUP_BIT = "01:00:00:00:00:00"
# Length, age in s and ns, priority, idle and hard timeout, cookie, packets, bytes, match's length.
_FLOW_STATS = struct.Struct("!H2xIIHHH6xQQQ2xH")
_MATCH_OFFSET = 48
_MULTIPART_HEADER = 8
# The offsets of the fields that vary in a flow statistics request. The mask follows the cookie.
_READ_XID_AT, _READ_TABLE_AT, _READ_COOKIE_AT = 4, 16, 32
# A switch answers nothing else while it lists entries, so a table is read in slices. Their number
# is limited, because the switch searches its whole table for each one.
_ENTRIES_IN_A_SLICE, _MAX_SLICES = 1024, 128
# A group's length, type and id; and the action type and port of a bucket with one action.
_GROUP, _PLAIN_BUCKET = struct.Struct("!HBxI"), struct.Struct("!16xH2xI8x")


class OpenFlow13(Codec):
    version = ofp.OFP_VERSION
    name = "1.3"
    modern = True
    highest_port = ofp.OFPP_MAX
    barrier_request = ofp.OFPT_BARRIER_REQUEST
    barrier_reply = ofp.OFPT_BARRIER_REPLY
    read_reply = ports_reply = ofp.OFPT_MULTIPART_REPLY
    _port = struct.Struct("!I4x6s2x16s6I8x")

    def __init__(self) -> None:
        super().__init__()
        self._templates = Templates(self.encode_addition)
        self._read_template = self.encode_read(0, 0)

    def add(self, xid: int, entry: Entry, hard_timeout: int) -> bytes:
        return self._templates.add(xid, self.table, entry, hard_timeout)

    def delete(self, xid: int, cookie: int, place: Place) -> bytes:
        if isinstance(place.match, bytes):
            return self.encode_deletion(xid, cookie, place)
        return self._templates.delete(xid, self.table, cookie, place.priority, place.match)

    def read_request(self, xid: int, entry: Entry, mask: int = EVERY_BIT) -> bytes:
        return self._read(xid, entry.cookie & mask, mask)

    def slices(self, entries: int) -> list[Slice]:
        """Divide the table by the lowest bits of the cookies, which in Spillway's are a hash."""
        count = min(_MAX_SLICES, 1 << (entries // _ENTRIES_IN_A_SLICE).bit_length())
        return [
            Slice(partial(self._read, cookie=bits, mask=count - 1), bits, count - 1)
            for bits in range(count)
        ]

    def _read(self, xid: int, cookie: int, mask: int) -> bytes:
        message = bytearray(self._read_template)
        struct.pack_into("!I", message, _READ_XID_AT, xid)
        message[_READ_TABLE_AT] = self.table
        struct.pack_into("!QQ", message, _READ_COOKIE_AT, cookie, mask)
        return bytes(message)

    def encode_addition(self, xid: int, entry: Entry, hard_timeout: int) -> bytes:
        """Encode with os-ken what `add` fills into a template."""
        actions = [
            parser.OFPActionGroup(to.id) if isinstance(to, Group) else parser.OFPActionOutput(to)
            for to in entry.outputs
        ]
        apply = parser.OFPInstructionActions(ofp.OFPIT_APPLY_ACTIONS, actions)
        message = parser.OFPFlowMod(
            self._datapath,
            cookie=entry.cookie,
            table_id=self.table,
            hard_timeout=hard_timeout,
            priority=entry.priority,
            match=_match(entry.match),
            instructions=[apply] if actions else [],
        )
        return self._encode(message, xid)

    def encode_deletion(self, xid: int, cookie: int, place: Place) -> bytes:
        """Encode a delete with os-ken. Its cookie spares a foreign entry in the same place."""
        message = parser.OFPFlowMod(
            self._datapath,
            cookie=cookie,
            cookie_mask=EVERY_BIT,
            table_id=self.table,
            command=ofp.OFPFC_DELETE_STRICT,
            priority=place.priority,
            out_port=ofp.OFPP_ANY,
            out_group=ofp.OFPG_ANY,
            match=_RawMatch(place.match) if isinstance(place.match, bytes) else _match(place.match),
        )
        return self._encode(message, xid)

    def encode_read(self, xid: int, cookie: int, mask: int = EVERY_BIT) -> bytes:
        message = parser.OFPFlowStatsRequest(
            self._datapath, table_id=self.table, cookie=cookie, cookie_mask=mask
        )
        return self._encode(message, xid)

    def ports_request(self, xid: int) -> bytes:
        return self._encode(parser.OFPPortDescStatsRequest(self._datapath), xid)

    def groups_request(self, xid: int) -> bytes:
        return self._encode(parser.OFPGroupDescStatsRequest(self._datapath), xid)

    def set_group(self, xid: int, group: int, port: int, *, exists: bool) -> bytes:
        command = ofp.OFPGC_MODIFY if exists else ofp.OFPGC_ADD
        bucket = parser.OFPBucket(actions=[parser.OFPActionOutput(port)])
        message = parser.OFPGroupMod(self._datapath, command, ofp.OFPGT_INDIRECT, group, [bucket])
        return self._encode(message, xid)

    def delete_group(self, xid: int, group: int) -> bytes:
        message = parser.OFPGroupMod(self._datapath, ofp.OFPGC_DELETE, ofp.OFPGT_INDIRECT, group)
        return self._encode(message, xid)

    def open_bundle(self, xid: int, bundle: int) -> bytes:
        return self._control_bundle(xid, bundle, ofp.ONF_BCT_OPEN_REQUEST)

    def discard_bundle(self, xid: int, bundle: int) -> bytes:
        return self._control_bundle(xid, bundle, ofp.ONF_BCT_DISCARD_REQUEST)

    def _control_bundle(self, xid: int, bundle: int, step: int) -> bytes:
        message = parser.ONFBundleCtrlMsg(self._datapath, bundle, step, ofp.ONF_BF_ATOMIC, [])
        return self._encode(message, xid)

    def parse_groups(self, body: bytes) -> Iterator[tuple[int, int | None]]:
        """Yield each group's id, with its port if it is an indirect group with a single output."""
        offset = _MULTIPART_HEADER
        while offset < len(body):
            length, kind, group = unpack(_GROUP, body, offset)
            if not _GROUP.size <= length <= len(body) - offset:
                raise ProtocolError("a group has an impossible length")
            port = None
            if kind == ofp.OFPGT_INDIRECT and length == _GROUP.size + _PLAIN_BUCKET.size:
                action, port = unpack(_PLAIN_BUCKET, body, offset + _GROUP.size)
                port = port if action == ofp.OFPAT_OUTPUT else None
            yield group, port
            offset += length

    def parse_rows(self, body: bytes) -> Iterator[Row]:
        offset = _MULTIPART_HEADER
        while offset < len(body):
            fields = unpack(_FLOW_STATS, body, offset)
            length, age, nanos, priority, idle, hard, cookie, packets, count, match_length = fields
            instructions = _MATCH_OFFSET + padded(match_length)
            if not instructions <= length <= len(body) - offset:
                raise ProtocolError("a flow entry has an impossible length")
            outputs = None if idle else _outputs(body[offset + instructions : offset + length])
            left = hard - age if hard else None
            match = body[offset + _MATCH_OFFSET : offset + _MATCH_OFFSET + match_length]
            age += nanos / 1e9
            yield Row(cookie, outputs, left, counter(count), priority, age, match, counter(packets))
            offset += length

    def parse_ports(self, body: bytes) -> list[Port]:
        return self._parse_ports(body, _MULTIPART_HEADER)

    def parse_error(self, body: bytes) -> SwitchError:
        error = unpack(TLV, body)
        full = error == (ofp.OFPET_FLOW_MOD_FAILED, ofp.OFPFMFC_TABLE_FULL)
        return SwitchError(str(ofp.ofp_error_code_to_str(*error)), full)


class _RawMatch(parser.OFPMatch):  # type: ignore[misc]
    """A match that is sent back exactly as the switch reported it, even if os-ken lacks a field."""

    def __init__(self, encoded: bytes) -> None:
        super().__init__()
        self._encoded = encoded.ljust(padded(len(encoded)), b"\0")

    def serialize(self, buf: bytearray, offset: int) -> int:
        buf[offset:] = self._encoded
        return len(self._encoded)


def _match(match: Match) -> Any:
    transport = "udp" if match.proto == PROTOCOLS["udp"] else "tcp"
    fields: dict[str, object] = {
        "in_port": match.in_port,
        "eth_dst": (_GROUP_BIT, _GROUP_BIT) if match.multicast else None,
        "eth_type": match.eth_type,
        "ip_proto": match.proto,
        f"{transport}_src": _masked(match.src_port, match.src_port_mask),
        f"{transport}_dst": _masked(match.dst_port, match.dst_port_mask),
        "icmpv6_type": match.icmpv6_type,
        "tcp_flags": tuple(match.tcp_flags) if match.tcp_flags else None,
    }
    for side, prefix in (("src", match.src), ("dst", match.dst)):
        if prefix is not None:
            address = str(prefix.network_address)
            masked = (address, str(prefix.netmask))
            fields[f"ipv{prefix.version}_{side}"] = address if prefix.num_addresses == 1 else masked
    return parser.OFPMatch(**{name: value for name, value in fields.items() if value is not None})


def _masked(port: int | None, mask: int | None) -> object:
    return port if mask is None else (port, mask)


# A table repeats a few distinct instructions many times.
@lru_cache(maxsize=1024)
def _outputs(instructions: bytes) -> tuple[Output, ...] | None:
    """Return an entry's ports and groups, or None if it has any other instruction or action."""
    ports: list[Output] = []
    for kind, instruction in tlvs(instructions):
        if kind != ofp.OFPIT_APPLY_ACTIONS:
            return None
        for action, value in tlvs(instruction[4:]):
            if action not in (ofp.OFPAT_OUTPUT, ofp.OFPAT_GROUP):
                return None
            (number,) = unpack("!I", value)
            ports.append(Group(number) if action == ofp.OFPAT_GROUP else number)
    return tuple(ports)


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

    def _fill(self, match: Match, outputs: tuple[Output, ...]) -> bytearray:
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
            number = to.id if isinstance(to, Group) else to
            assert isinstance(number, int)
            message[at : at + 4] = number.to_bytes(4)
        return message


def _shape(match: Match, outputs: tuple[Output, ...]) -> object:
    """Return a key that is equal for the entries that can share a template."""
    src, dst = match.src, match.dst
    return (
        tuple(map(type, outputs)),
        (match.multicast, match.eth_type, match.proto),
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
