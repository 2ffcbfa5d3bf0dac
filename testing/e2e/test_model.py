"""The model of the table, which the property tests trust, against Open vSwitch."""

import re
import socket
import struct
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spillway.openflow import wire
from spillway.openflow.connection import DIALECTS
from spillway_lab.processes import run
from support.model import ICMPV6, TCP, UDP, outputs, table_of
from support.strategies import MODES, any_packets, whole_sites

pytestmark = pytest.mark.lab


@pytest.fixture(scope="module")
def bridge(ovs):
    ovs.add_bridge("model", 9, {}, "127.0.0.1:1", protocols="OpenFlow10,OpenFlow13")


def program(dialect, entries):
    framer, kinds = wire.Framer(), []
    framer.version = dialect.version
    with socket.socket(socket.AF_UNIX) as channel:
        channel.settimeout(20)
        channel.connect("/run/openvswitch/model.mgmt")
        additions = b"".join(dialect.add(1, entry, 0) for entry in entries)
        channel.sendall(wire.hello([dialect.version]) + additions + dialect.barrier(2))
        while dialect.barrier_reply not in kinds:
            kinds += [message.kind for message in framer.feed(channel.recv(65536))]
    assert wire.ERROR not in kinds


def frame_of(packet):
    """The packet's bytes, so that it is the switch's own parser that reads them."""
    eth_type, payload = packet.as_read().eth_type, bytes(46)
    if packet.src is not None:
        ports = packet.src_port, packet.dst_port
        body = {
            TCP: struct.pack("!HHIIBBHHH", *ports, 1, 1, 0x50, packet.flags, 1000, 0, 0),
            UDP: struct.pack("!HHHH", *ports, 48, 0),
            ICMPV6: bytes([packet.icmp_type]),
        }.get(packet.proto, b"")
        body, addresses = body.ljust(48, b"\0"), packet.src.packed + packet.dst.packed
        if packet.src.version == 4:
            offset = {None: 0, "first": 0x2000, "later": 6}[packet.fragment]
            header = struct.pack(
                "!BBHHHBBH", 0x45, 0, 20 + len(body), 1, offset, 64, packet.proto, 0
            )
        else:
            if packet.fragment:
                body = (
                    struct.pack("!BxHI", packet.proto, 1 if packet.fragment == "first" else 48, 1)
                    + body
                )
            header = struct.pack(
                "!IHBB", 6 << 28, len(body), 44 if packet.fragment else packet.proto, 255
            )
        payload = header + addresses + body
    tag = b"" if packet.vlan is None else struct.pack("!HH", 0x8100, packet.vlan)
    macs = bytes.fromhex(("ffffffffffff" if packet.multicast else "020000000002") + "020000000001")
    return macs + tag + struct.pack("!H", eth_type) + payload


@pytest.mark.parametrize("dialect", DIALECTS.values(), ids=lambda dialect: dialect.name)
@settings(max_examples=50)
@given(st.data(), whole_sites(modes=MODES))
def test_the_model_and_open_vswitch_agree(ovs, bridge, dialect, data, site):
    entries = list(filter(dialect().can_hold, table_of(site.config, site.requests)))
    ovs.ofctl("del-flows", "model")
    program(dialect(), entries)
    from_firewall = [site.domain.firewall.lan_port] if site.domain.firewall else []
    for packet in data.draw(st.lists(any_packets(site), min_size=10, max_size=10)):
        for port in (packet.in_port, *from_firewall):
            trace = run(
                "ovs-appctl", "ofproto/trace", "model", f"in_port={port}", frame_of(packet).hex()
            )
            actual = {int(n) for n in re.findall(r"^ +output:(\d+)$", trace, re.MULTILINE)}
            assert actual == outputs(entries, replace(packet, in_port=port)), trace
