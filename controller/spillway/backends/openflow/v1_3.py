"""The codec for OpenFlow 1.3."""

import struct
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any

from os_ken.ofproto import ofproto_v1_3 as ofp
from os_ken.ofproto import ofproto_v1_3_parser as parser

from spillway.backends.openflow.actions import Group, GroupPorts, Output, Outputs, Rewrite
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
from spillway.backends.openflow.entries import PROTOCOLS, Entry, Match, Place, Row
from spillway.backends.openflow.packet_in import COPIED_BYTES
from spillway.backends.openflow.templates import Templates

_GROUP_BIT = "01:00:00:00:00:00"
# Length, age in s and ns, priority, idle and hard timeout, cookie, packets, bytes, match's length.
_FLOW_STATS = struct.Struct("!H2xIIHHH6xQQQ2xH")
_MATCH_OFFSET = 48
_MULTIPART_HEADER = 8
_PACKET_MATCH_AT = 16
# The offsets of the fields that vary in a flow statistics request. The mask follows the cookie.
_READ_XID_AT, _READ_TABLE_AT, _READ_COOKIE_AT = 4, 16, 32
# A switch answers nothing else while it lists entries, so a table is read in slices. Their number
# is limited, because the switch searches its whole table for each one.
_ENTRIES_IN_A_SLICE, _MAX_SLICES = 1024, 128
# A group's length, type and id; and the action type and port of a bucket with one action.
_GROUP, _PLAIN_BUCKET = struct.Struct("!HBxI"), struct.Struct("!16xH2xI8x")

_PLAIN_REWRITES = {
    ofp.OFPAT_DEC_NW_TTL: Rewrite("dec_ttl"),
    ofp.OFPAT_PUSH_VLAN: Rewrite("push_vlan"),
    ofp.OFPAT_POP_VLAN: Rewrite("pop_vlan"),
}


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
        actions = list(map(_action, entry.outputs))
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

    def set_group(self, xid: int, group: int, ports: GroupPorts, *, exists: bool) -> bytes:
        command = ofp.OFPGC_MODIFY if exists else ofp.OFPGC_ADD
        if isinstance(ports, int):
            kind, buckets = ofp.OFPGT_INDIRECT, [parser.OFPBucket(actions=[_action(ports)])]
        else:
            # Each bucket watches its port, so the switch itself leaves out a member that is down.
            kind = ofp.OFPGT_SELECT
            buckets = [parser.OFPBucket(1, port, actions=[_action(port)]) for port in ports]
        return self._encode(parser.OFPGroupMod(self._datapath, command, kind, group, buckets), xid)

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

    def parse_groups(self, body: bytes) -> Iterator[tuple[int, GroupPorts | None]]:
        """Yield each group's id, with its ports if it is of a kind that `set_group` makes."""
        offset = _MULTIPART_HEADER
        while offset < len(body):
            length, kind, group = unpack(_GROUP, body, offset)
            if not _GROUP.size <= length <= len(body) - offset:
                raise ProtocolError("a group has an impossible length")
            ports = _bucket_ports(body[offset + _GROUP.size : offset + length])
            if kind == ofp.OFPGT_INDIRECT and len(ports) == 1:
                yield group, ports[0]
            else:
                yield group, ports if ports and kind == ofp.OFPGT_SELECT else None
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

    def parse_packet_in(self, body: bytes) -> tuple[int, bytes]:
        (length,) = unpack("!2xH", body, _PACKET_MATCH_AT)
        at, port = _PACKET_MATCH_AT + 4, 0
        while at < _PACKET_MATCH_AT + length:
            (field,) = unpack("!I", body, at)
            if field == ofp.OXM_OF_IN_PORT:
                (port,) = unpack("!I", body, at + 4)
            at += 4 + field % 256
        return port, body[_PACKET_MATCH_AT + padded(length) + 2 :]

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
        "eth_dst": (_GROUP_BIT, _GROUP_BIT) if match.multicast else match.eth_dst,
        "vlan_vid": match.vlan and match.vlan | ofp.OFPVID_PRESENT,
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


def _action(action: Output) -> Any:
    match action:
        case Group(group):
            return parser.OFPActionGroup(group)
        case Rewrite("dec_ttl"):
            return parser.OFPActionDecNwTtl()
        case Rewrite("push_vlan"):
            return parser.OFPActionPushVlan()
        case Rewrite("pop_vlan"):
            return parser.OFPActionPopVlan()
        case Rewrite("vlan_vid", int(vlan)):
            return parser.OFPActionSetField(vlan_vid=vlan | ofp.OFPVID_PRESENT)
        case Rewrite(field, mac):
            return parser.OFPActionSetField(**{field: mac})
    return parser.OFPActionOutput(action, COPIED_BYTES)


def _parse_action(kind: int, value: bytes) -> Output | None:
    if kind in (ofp.OFPAT_OUTPUT, ofp.OFPAT_GROUP):
        number: int = unpack("!I", value)[0]
        return Group(number) if kind == ofp.OFPAT_GROUP else number
    if kind != ofp.OFPAT_SET_FIELD:
        return _PLAIN_REWRITES.get(kind)
    (field,) = unpack("!I", value)
    if field == ofp.OXM_OF_VLAN_VID:
        return Rewrite("vlan_vid", unpack("!4xH", value)[0] & ~ofp.OFPVID_PRESENT)
    if field in (ofp.OXM_OF_ETH_SRC, ofp.OXM_OF_ETH_DST):
        return Rewrite(
            "eth_src" if field == ofp.OXM_OF_ETH_SRC else "eth_dst", value[4:10].hex(":")
        )
    return None


def _bucket_ports(buckets: bytes) -> tuple[int, ...]:
    """Return each bucket's port, or none at all unless every bucket has just one output."""
    found = [] if len(buckets) % _PLAIN_BUCKET.size else list(_PLAIN_BUCKET.iter_unpack(buckets))
    is_plain = all(action == ofp.OFPAT_OUTPUT for action, _ in found)
    return tuple(port for _, port in found) if is_plain else ()


# A table repeats a few distinct instructions many times.
@lru_cache(maxsize=1024)
def _outputs(instructions: bytes) -> Outputs | None:
    """Return an entry's actions, or None if it does anything that none of Spillway's would."""
    actions: list[Output] = []
    for kind, instruction in tlvs(instructions):
        if kind != ofp.OFPIT_APPLY_ACTIONS:
            return None
        for element in tlvs(instruction[4:]):
            if (action := _parse_action(*element)) is None:
                return None
            actions.append(action)
    return tuple(actions)
