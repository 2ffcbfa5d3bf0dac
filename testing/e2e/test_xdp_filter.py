"""What the XDP filter drops and passes, in the real kernel."""

import struct
from contextlib import closing
from time import monotonic

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spillway.api.messages import Flow
from spillway.api.sensor import entry_of
from spillway_lab.frames import ACK, frame_of, run_through
from spillway_lab.processes import run
from spillway_sensor import attachment
from spillway_sensor.libbpf import Mode
from spillway_sensor.table import Table
from support.sensors import capture
from support.sites import flow

pytestmark = pytest.mark.lab

V4, V6 = flow(), flow(orig_h="2001:db8:1::10", resp_h="2001:db8:2::20")
FIN, SYN, RST, PSH = 1, 2, 4, 8


@pytest.fixture(scope="module")
def program():
    with closing(attachment.load()) as program:
        yield program


def put(table, match, seconds=600):
    table.put(entry := bytes.fromhex(entry_of(match)), monotonic() + seconds)
    return entry


def drops(program, match, frame, seconds=600):
    (table := Table(program.maps)).clear()
    put(table, match, seconds)
    return run_through(program, frame).dropped


def changed(frame, at, new):
    return frame[:at] + new + frame[at + len(new) :]


# These differ in their first byte, in their last, or in the order of two halves' bytes.
_HOSTS = {
    4: ["10.0.0.2", "10.0.0.130", "200.0.0.1"],
    6: ["2001:db8::1:2", "2001:db8::2:1", "2001:db8:0:1::1", "a00:2::"],
}


@st.composite
def flows(draw, version, *, open_ports):
    hosts = draw(st.permutations(_HOSTS[version]))
    ports = st.sampled_from([256, 1, *[None] * open_ports])
    return Flow(
        proto=draw(st.sampled_from(["tcp", "tcp", "tcp", "udp"])),
        **{"orig_h": hosts[0], "resp_h": hosts[1], "orig_p": draw(ports), "resp_p": draw(ports)},
        vlan=draw(st.sampled_from([0, 100, *[None] * open_ports * 2])),
    )


def covers(match, packet):
    ends = (packet.orig_h, packet.orig_p), (packet.resp_h, packet.resp_p)
    wanted = (match.orig_h, match.orig_p), (match.resp_h, match.resp_p)
    return (
        match.proto == packet.proto
        and match.vlan in (None, packet.vlan)
        and any(
            all(h == host and p in (None, port) for (h, p), (host, port) in zip(wanted, way))  # noqa: B905
            for way in (ends, ends[::-1])
        )
    )


@given(data=st.data(), version=st.sampled_from([4, 6]))
def test_a_packet_is_dropped_exactly_if_an_entry_covers_it(program, data, version):
    (table := Table(program.maps)).clear()
    matches = data.draw(st.lists(flows(version, open_ports=True), min_size=1, max_size=12))
    for match in matches:
        put(table, match)
    either = flows(version, open_ports=False) | flows(10 - version, open_ports=False)
    dropped = 0
    for packet in data.draw(st.lists(either, min_size=10, max_size=10)):
        wanted = any(covers(match, packet) for match in matches)
        assert run_through(program, frame_of(packet, 100)).dropped == wanted
        dropped += 100 * wanted
    assert sum(map(sum, table.read().values())) == dropped


@pytest.mark.parametrize("match", [V4, V6])
@pytest.mark.parametrize("back", [False, True])
def test_a_connections_opening_and_close_reach_zeek(program, match, back):
    for flags in (SYN, SYN | ACK, FIN | ACK, FIN | PSH | ACK, RST, RST | ACK):
        assert not drops(program, match, frame_of(match, flags=flags, back=back))
    for flags in (ACK, ACK | PSH):
        assert drops(program, match, frame_of(match, flags=flags, back=back))


def _tags(*tags):
    return frame_of(V4)[:12] + bytes.fromhex("".join(tags)) + frame_of(V4)[12:]


def _extension(number):
    frame = frame_of(V6)
    return changed(frame[:54], 20, bytes([number])) + struct.pack("!B7x", 6) + frame[54:]


UNSURE = {
    "a first fragment": (V4, changed(frame_of(V4), 20, b"\x20\x00")),
    "a later fragment that looks like a header": (V4, changed(frame_of(V4), 20, b"\x00\x01")),
    "IPv4 options": (V4, changed(frame_of(V4, 100), 14, b"\x46")),
    "another IP version than the frame's": (V4, changed(frame_of(V4), 14, b"\x65")),
    "an IPv6 fragment": (V6, _extension(44)),
    "IPv6 hop-by-hop options": (V6, _extension(0)),
    "an IPv6 routing header": (V6, _extension(43)),
    "two tags": (V4, _tags("88a80064", "81000064")),
    "a priority tag, for untagged frames": (flow(vlan=0), _tags("8100e000")),
    "a cut TCP header": (V4, frame_of(V4)[:50]),
    "MPLS": (V4, changed(frame_of(V4), 12, b"\x88\x47")),
}


@pytest.mark.parametrize("case", UNSURE)
def test_what_the_filter_cannot_be_sure_of_reaches_zeek(program, case):
    assert not drops(program, *UNSURE[case])


def test_a_tag_counts_whatever_its_type_and_priority(program):
    assert drops(program, V4, changed(frame_of(V4), 20, b"\x40\x00"))
    assert drops(program, V4, _tags("8100e000"))
    assert drops(program, flow(vlan=100), _tags("8100e064"))
    assert drops(program, flow(vlan=100), _tags("88a80064"))


def test_an_entry_past_its_deadline_drops_nothing_and_hides_no_wider_one(program):
    assert not drops(program, V4, frame_of(V4), seconds=-0.001)
    service = put(table := Table(program.maps), flow(orig_p=None))
    assert run_through(program, frame_of(V4, 100)).dropped
    assert table.read()[service] == (100, 0)


def test_a_large_table_is_read_whole(program):
    (table := Table(program.maps)).clear()
    entries = {put(table, flow(port)) for port in range(1, 10_000)}
    assert table.read().keys() == entries


@pytest.mark.parametrize("mode", [Mode.NATIVE, Mode.GENERIC])
def test_jumbo_and_tagged_frames_are_dropped_and_counted_on_an_interface(mode):
    with (
        capture("capture", native=mode is Mode.NATIVE) as interface,
        attachment.attach(["capture"]) as attached,
    ):
        assert attached.modes == {"capture": mode}
        assert "rx-vlan-offload: off" in run("ethtool", "--show-features", "capture")
        entry = put(table := Table(attached.program.maps), tagged := flow(vlan=100))
        assert not interface.passes(frame_of(tagged, 9014))
        assert not interface.passes(frame_of(tagged, 1000, back=True))
        assert interface.passes(frame_of(flow(vlan=101), 9014))
        assert interface.passes(frame_of(flow(vlan=0), 9014))
        assert table.read()[entry] == (9014, 1000)
        assert table.totals()[1] == 10014
