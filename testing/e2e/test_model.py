"""The model of the table, which the property tests trust, against Open vSwitch."""

import re
import socket
import struct
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spillway.openflow import codec
from spillway_lab.processes import run
from support.model import ICMPV6, TCP, UDP, outputs, table_of
from support.strategies import any_packets, whole_sites

pytestmark = pytest.mark.lab


@pytest.fixture(scope="module")
def switch(ovs):
    ovs.add_bridge("model", 9, {}, "127.0.0.1:1")
    with socket.socket(socket.AF_UNIX) as channel:
        channel.settimeout(20)
        channel.connect("/run/openvswitch/model.mgmt")
        channel.sendall(codec.hello(0))
        yield channel, codec.Framer()


def program(switch, entries):
    channel, framer = switch
    channel.sendall(b"".join(codec.add(1, entry, 0) for entry in entries) + codec.barrier(2))
    kinds = []
    while codec.Kind.BARRIER_REPLY not in kinds:
        kinds += [message.kind for message in framer.feed(channel.recv(65536))]
    assert codec.Kind.ERROR not in kinds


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
    macs = bytes.fromhex(("0180c2000002" if packet.multicast else "020000000002") + "020000000001")
    return macs + tag + struct.pack("!H", eth_type) + payload


@settings(max_examples=60)
@given(st.data(), whole_sites())
def test_the_model_and_open_vswitch_agree(ovs, switch, data, site):
    entries = table_of(site.config, site.requests)
    ovs.ofctl("del-flows", "model")
    program(switch, entries)
    for packet in data.draw(st.lists(any_packets(site), min_size=10, max_size=10)):
        for port in (packet.in_port, site.domain.firewall.lan_port):
            trace = run(
                "ovs-appctl", "ofproto/trace", "model", f"in_port={port}", frame_of(packet).hex()
            )
            actual = {
                int(number) for number in re.findall(r"^ +output:(\d+)$", trace, re.MULTILINE)
            }
            assert actual == outputs(entries, replace(packet, in_port=port)), trace
