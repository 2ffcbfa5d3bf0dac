"""The model of the table, which the property tests trust, against Open vSwitch."""

import re
import socket
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spillway.backends.openflow.codec import ERROR, Framer, hello
from spillway.backends.openflow.connection import CODECS
from spillway_lab.processes import run
from support.model import outputs, table_of
from support.model_frames import frame_of
from support.strategies import MODES, any_packets, whole_sites

pytestmark = pytest.mark.lab


@pytest.fixture(scope="module")
def bridge(ovs):
    ovs.add_bridge("model", 9, {}, "127.0.0.1:1", protocols="OpenFlow10,OpenFlow13")


def program(dialect, entries):
    framer, kinds = Framer(), []
    framer.version = dialect.version
    with socket.socket(socket.AF_UNIX) as channel:
        channel.settimeout(20)
        channel.connect("/run/openvswitch/model.mgmt")
        additions = b"".join(dialect.add(1, entry, 0) for entry in entries)
        channel.sendall(hello([dialect.version]) + additions + dialect.barrier(2))
        while dialect.barrier_reply not in kinds:
            kinds += [message.kind for message in framer.feed(channel.recv(65536))]
    assert ERROR not in kinds


@pytest.mark.parametrize("dialect", CODECS.values(), ids=lambda dialect: dialect.name)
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
