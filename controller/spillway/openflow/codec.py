"""OpenFlow 1.3 messages as bytes.

os-ken encodes everything. Replies are read with `struct`: few fields are needed, and os-ken
takes hundreds of times as long over a large table.
"""

import struct
from collections.abc import Iterator
from enum import IntEnum
from typing import Any, NamedTuple

from os_ken.ofproto import ofproto_protocol
from os_ken.ofproto import ofproto_v1_3 as ofp
from os_ken.ofproto import ofproto_v1_3_parser as parser

from spillway.core.entries import PROTOCOLS, Entry, Match
from spillway.core.reconcile import Row

VERSION: int = ofp.OFP_VERSION
_DATAPATH = ofproto_protocol.ProtocolDesc(VERSION)
_TABLE = 0
_EVERY_BIT = 2**64 - 1
_GROUP_BIT = "01:00:00:00:00:00"

_HEADER = struct.Struct("!BBHI")
_TLV = struct.Struct("!HH")
# Length, duration, priority, idle timeout, hard timeout, cookie, bytes, and the match's length.
_FLOW_STATS = struct.Struct("!H2xI4xHHH6xQ8xQ2xH")
_MATCH_OFFSET = 48


class Kind(IntEnum):
    HELLO = ofp.OFPT_HELLO
    ERROR = ofp.OFPT_ERROR
    ECHO_REQUEST = ofp.OFPT_ECHO_REQUEST
    FEATURES_REPLY = ofp.OFPT_FEATURES_REPLY
    MULTIPART_REPLY = ofp.OFPT_MULTIPART_REPLY
    BARRIER_REPLY = ofp.OFPT_BARRIER_REPLY


class Garbled(Exception):
    """The peer does not speak OpenFlow 1.3."""


class Message(NamedTuple):
    version: int
    kind: int
    xid: int
    body: bytes


class SwitchError(NamedTuple):
    type: int
    code: int

    @property
    def table_full(self) -> bool:
        return (self.type, self.code) == (ofp.OFPET_FLOW_MOD_FAILED, ofp.OFPFMFC_TABLE_FULL)

    def __str__(self) -> str:
        return str(ofp.ofp_error_code_to_str(self.type, self.code))


class Framer:
    """Cuts a byte stream into messages. Holds at most one unfinished message, so 64 KiB."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[Message]:
        self._buffer += data
        while len(self._buffer) >= _HEADER.size:
            version, kind, length, xid = _HEADER.unpack_from(self._buffer)
            if length < _HEADER.size or (version != VERSION and kind != Kind.HELLO):
                raise Garbled(f"not an OpenFlow 1.3 header: {self._buffer[:8].hex()}")
            if len(self._buffer) < length:
                return
            body = bytes(self._buffer[_HEADER.size : length])
            del self._buffer[:length]
            yield Message(version, kind, xid, body)


def _encode(message: Any, xid: int) -> bytes:
    message.set_xid(xid)
    message.serialize()
    return bytes(message.buf)


def hello(xid: int) -> bytes:
    return _encode(parser.OFPHello(_DATAPATH), xid)


def features_request(xid: int) -> bytes:
    return _encode(parser.OFPFeaturesRequest(_DATAPATH), xid)


def echo_reply(xid: int, data: bytes) -> bytes:
    return _encode(parser.OFPEchoReply(_DATAPATH, data), xid)


def barrier(xid: int) -> bytes:
    return _encode(parser.OFPBarrierRequest(_DATAPATH), xid)


def add(xid: int, entry: Entry, hard_timeout: int) -> bytes:
    """Adding an entry that exists restarts its timeout and keeps its counters.

    There is no idle timeout: the switch would end one direction of a shunt without the other.
    """
    actions = [parser.OFPActionOutput(port) for port in entry.outputs]
    apply = parser.OFPInstructionActions(ofp.OFPIT_APPLY_ACTIONS, actions)
    message = parser.OFPFlowMod(
        _DATAPATH,
        cookie=entry.cookie,
        table_id=_TABLE,
        hard_timeout=hard_timeout,
        priority=entry.priority,
        match=_match(entry.match),
        instructions=[apply] if actions else [],
    )
    return _encode(message, xid)


def delete(xid: int, cookie: int) -> bytes:
    """By cookie, which cannot hit another program's entry."""
    message = parser.OFPFlowMod(
        _DATAPATH,
        cookie=cookie,
        cookie_mask=_EVERY_BIT,
        table_id=_TABLE,
        command=ofp.OFPFC_DELETE,
        out_port=ofp.OFPP_ANY,
        out_group=ofp.OFPG_ANY,
    )
    return _encode(message, xid)


def read_request(xid: int, cookie: int | None) -> bytes:
    """Ask for one entry, or with None for the whole table."""
    message = parser.OFPFlowStatsRequest(
        _DATAPATH, table_id=_TABLE, cookie=cookie or 0, cookie_mask=_EVERY_BIT if cookie else 0
    )
    return _encode(message, xid)


def _match(match: Match) -> Any:
    transport = "udp" if match.proto == PROTOCOLS["udp"] else "tcp"
    fields: dict[str, object] = {
        "in_port": match.in_port,
        "eth_dst": (_GROUP_BIT, _GROUP_BIT) if match.multicast else None,
        "eth_type": match.eth_type,
        "ip_proto": match.proto,
        f"{transport}_src": match.src_port,
        f"{transport}_dst": match.dst_port,
        "icmpv6_type": match.icmpv6_type,
        "tcp_flags": tuple(match.tcp_flags) if match.tcp_flags else None,
    }
    for side, prefix in (("src", match.src), ("dst", match.dst)):
        if prefix is not None:
            address = str(prefix.network_address)
            masked = (address, str(prefix.netmask))
            fields[f"ipv{prefix.version}_{side}"] = address if prefix.num_addresses == 1 else masked
    return parser.OFPMatch(**{name: value for name, value in fields.items() if value is not None})


def _unpack(layout: struct.Struct | str, data: bytes, offset: int = 0) -> tuple[int, ...]:
    try:
        if isinstance(layout, str):
            return struct.unpack_from(layout, data, offset)
        return layout.unpack_from(data, offset)
    except struct.error:
        raise Garbled("a message is cut short") from None


def _padded(length: int) -> int:
    return (length + 7) // 8 * 8


def _tlvs(data: bytes) -> Iterator[tuple[int, bytes]]:
    offset = 0
    while offset < len(data):
        kind, length = _unpack(_TLV, data, offset)
        if length < _TLV.size:
            raise Garbled("an element has an impossible length")
        yield kind, data[offset + _TLV.size : offset + length]
        offset += _padded(length)


def offers_our_version(message: Message) -> bool:
    for kind, value in _tlvs(message.body):
        if kind == ofp.OFPHET_VERSIONBITMAP:
            return bool(_unpack("!I", value)[0] >> VERSION & 1)
    return message.version >= VERSION


def parse_dpid(body: bytes) -> int:
    return _unpack("!Q", body)[0]


def parse_error(body: bytes) -> SwitchError:
    return SwitchError(*_unpack(_TLV, body))


def has_more_parts(body: bytes) -> bool:
    return bool(_unpack(_TLV, body)[1] & ofp.OFPMPF_REPLY_MORE)


def parse_rows(body: bytes) -> Iterator[Row]:
    """The entries in one part of the reply to `read_request`."""
    offset = 8
    while offset < len(body):
        fields = _unpack(_FLOW_STATS, body, offset)
        length, age, priority, idle, hard, cookie, count, match_length = fields
        instructions = _MATCH_OFFSET + _padded(match_length)
        if not instructions <= length <= len(body) - offset:
            raise Garbled("a flow entry has an impossible length")
        outputs = None if idle else _outputs(body[offset + instructions : offset + length])
        # All ones is how a switch says that it has no such counter.
        yield Row(cookie, outputs, hard - age if hard else None, count % _EVERY_BIT, priority)
        offset += length


def _outputs(instructions: bytes) -> tuple[int, ...] | None:
    ports = []
    for kind, instruction in _tlvs(instructions):
        if kind != ofp.OFPIT_APPLY_ACTIONS:
            return None
        for action, value in _tlvs(instruction[4:]):
            if action != ofp.OFPAT_OUTPUT:
                return None
            ports.append(_unpack("!I", value)[0])
    return tuple(ports)
