"""The codec for OpenFlow 1.0."""

import struct
from collections.abc import Iterator
from typing import Any

from os_ken.ofproto import ofproto_v1_0 as ofp
from os_ken.ofproto import ofproto_v1_0_parser as parser

from spillway.backends.openflow.actions import rewrites
from spillway.backends.openflow.codec import (
    EVERY_BIT,
    TLV,
    Codec,
    Port,
    ProtocolError,
    Slice,
    SwitchError,
    counter,
    tlvs,
    unpack,
)
from spillway.backends.openflow.entries import ETH_IP, Entry, Match, Place, Row
from spillway.backends.openflow.packet_in import COPIED_BYTES

_ALL_TABLES = 0xFF
_BROADCAST = "ff:ff:ff:ff:ff:ff"
# Length, match, age in s and ns, priority, idle and hard timeout, cookie, packets and bytes.
_FLOW_STATS = struct.Struct("!H2x40sIIHHH6xQQQ")
_PACKET_IN = struct.Struct("!6xH2x")
_NO_VLAN = 0xFFFF
_STATS_HEADER = 4
_FEATURES_HEADER = 24


class OpenFlow10(Codec):
    """OpenFlow 1.0 cannot select entries by cookie, so reads and deletes go by the match."""

    version = ofp.OFP_VERSION
    name = "1.0"
    modern = False
    lost = (
        "IPv6 shunts, blocks included",
        "IPv6 balancing: all of it goes to the default group, and counts as outside",
        "IPv6 between LAN ports",
        "exact byte counts of a shunt that is renewed or shared",
    )
    highest_port = ofp.OFPP_MAX
    barrier_request = ofp.OFPT_BARRIER_REQUEST
    barrier_reply = ofp.OFPT_BARRIER_REPLY
    read_reply = ofp.OFPT_STATS_REPLY
    ports_reply = ofp.OFPT_FEATURES_REPLY
    _port = struct.Struct("!H6s16s6I")

    def can_hold(self, entry: Entry) -> bool:
        match = entry.match
        inside_ipv6 = match.eth_type == ETH_IP[6] and (match.src or match.dst or match.proto)
        masked = match.tcp_flags or match.src_port_mask or match.dst_port_mask
        return not (inside_ipv6 or masked or rewrites(entry.outputs))

    def add(self, xid: int, entry: Entry, hard_timeout: int) -> bytes:
        message = parser.OFPFlowMod(
            self._datapath,
            _match(entry.match),
            cookie=entry.cookie,
            hard_timeout=hard_timeout,
            priority=entry.priority,
            actions=[
                # A reserved port has the same low 16 bits as in later versions.
                parser.OFPActionOutput(port & 0xFFFF, COPIED_BYTES)
                for port in entry.outputs
                if isinstance(port, int)
            ],
        )
        return self._encode(message, xid)

    def delete(self, xid: int, cookie: int, place: Place) -> bytes:
        match, strict = _match(place.match), ofp.OFPFC_DELETE_STRICT
        message = parser.OFPFlowMod(self._datapath, match, command=strict, priority=place.priority)
        return self._encode(message, xid)

    def read_request(self, xid: int, entry: Entry, mask: int = EVERY_BIT) -> bytes:
        return self._encode_read(xid, _match(entry.match))

    def slices(self, entries: int) -> list[Slice]:
        return [Slice(lambda xid: self._encode_read(xid, parser.OFPMatch()), 0, 0)]

    def _encode_read(self, xid: int, match: Any) -> bytes:
        message = parser.OFPFlowStatsRequest(self._datapath, 0, match, _ALL_TABLES, ofp.OFPP_NONE)
        return self._encode(message, xid)

    def ports_request(self, xid: int) -> bytes:
        return self.features_request(xid)

    def parse_rows(self, body: bytes) -> Iterator[Row]:
        offset = _STATS_HEADER
        while offset < len(body):
            fields = unpack(_FLOW_STATS, body, offset)
            length, match, age, nanos, priority, idle, hard, cookie, packets, count = fields
            if not _FLOW_STATS.size <= length <= len(body) - offset:
                raise ProtocolError("a flow entry has an impossible length")
            outputs = None if idle else _outputs(body[offset + _FLOW_STATS.size : offset + length])
            left = hard - age if hard else None
            age += nanos / 1e9
            yield Row(cookie, outputs, left, counter(count), priority, age, match, counter(packets))
            offset += length

    def parse_ports(self, body: bytes) -> list[Port]:
        return self._parse_ports(body, _FEATURES_HEADER)

    def parse_packet_in(self, body: bytes) -> tuple[int, bytes]:
        return unpack(_PACKET_IN, body)[0], body[_PACKET_IN.size :]

    def parse_error(self, body: bytes) -> SwitchError:
        kind, code = unpack(TLV, body)
        full = (kind, code) == (ofp.OFPET_FLOW_MOD_FAILED, ofp.OFPFMFC_ALL_TABLES_FULL)
        return SwitchError(str(ofp.ofp_error_code_to_str(kind, code)), full)


def _match(match: Match | bytes) -> Any:
    if isinstance(match, bytes):
        return parser.OFPMatch.parse(match, 0)
    fields: dict[str, object] = {
        "in_port": match.in_port,
        # 1.0 cannot mask an Ethernet address. Of all multicast, broadcast is what matters here.
        "dl_dst": _BROADCAST if match.multicast else match.eth_dst,
        "dl_vlan": None if match.vlan is None else match.vlan or _NO_VLAN,
        "dl_type": match.eth_type,
        "nw_proto": match.proto,
        "tp_src": match.src_port,
        "tp_dst": match.dst_port,
    }
    for side, prefix in (("src", match.src), ("dst", match.dst)):
        if prefix is not None:
            fields[f"nw_{side}"] = int(prefix.network_address)
            fields[f"nw_{side}_mask"] = prefix.prefixlen
    return parser.OFPMatch(**fields)


def _outputs(actions: bytes) -> tuple[int, ...] | None:
    """Return an entry's output ports, or None if it has any other action."""
    ports = []
    for action, value in tlvs(actions):
        if action != ofp.OFPAT_OUTPUT:
            return None
        (port,) = unpack("!H", value)
        ports.append(port if port <= ofp.OFPP_MAX else port | 0xFFFF0000)
    return tuple(ports)
