"""Reading OpenFlow from a peer that may send anything."""

import struct
from contextlib import suppress
from ipaddress import ip_network

import pytest
from hypothesis import given
from hypothesis import strategies as st
from os_ken.ofproto import ofproto_protocol

from spillway.backends.openflow.actions import Group
from spillway.backends.openflow.codec import Framer, Message, ProtocolError, agree
from spillway.backends.openflow.connection import CODECS
from spillway.backends.openflow.entries import Entry, Match
from spillway.backends.openflow.v1_3 import OpenFlow13
from support.model import table_of
from support.strategies import MODES, whole_sites


def message(kind, body=b"", version=4):
    return struct.pack("!BBHI", version, kind, 8 + len(body), 7) + body


def framer(version=4):
    made = Framer()
    made.version = version
    return made


@given(st.lists(st.binary(max_size=40), max_size=5), st.integers(1, 30))
def test_messages_come_out_whole_however_the_stream_is_cut(bodies, size):
    stream, reader = b"".join(message(2, body) for body in bodies), framer()
    found = [m for at in range(0, len(stream), size) for m in reader.feed(stream[at : at + size])]
    assert [m.body for m in found] == bodies


@pytest.mark.parametrize("agreed", [None, 4])
@pytest.mark.parametrize(
    "data", [b"GET / HTTP/1.1\r\n", b"\x04\x02\x00\x07\0\0\0\0", message(2, version=1)]
)
def test_what_is_not_the_agreed_version_is_a_protocol_error(data, agreed):
    with pytest.raises(ProtocolError):
        list(framer(agreed).feed(data))


@pytest.mark.parametrize(
    ("version", "bitmap", "agreed"),
    [
        (4, None, 4),
        (6, None, 4),
        (1, None, 1),
        (3, None, None),
        (6, 0x52, 4),
        (6, 0x42, 1),
        (6, 0x60, None),
    ],
)
def test_version_negotiation(version, bitmap, agreed):
    body = b"" if bitmap is None else struct.pack("!HHI", 1, 8, bitmap)
    assert agree(Message(version, 0, 0, body), CODECS) == agreed


@given(st.integers(0, 200), st.integers(0, 40), st.binary(min_size=0, max_size=120))
def test_a_damaged_table_is_refused_or_yields_no_more_rows_than_fit(length, match_length, rest):
    for version, header in ((4, 8), (1, 4)):
        body = bytes(header) + struct.pack("!H48xH", length, match_length) + rest
        with suppress(ProtocolError):
            assert len(list(CODECS[version]().parse_rows(body))) <= len(body) // 48


@given(st.sampled_from(list(CODECS.values())), st.binary(max_size=140))
def test_damaged_ports_and_errors_are_refused_or_read(codec, body):
    for parse in (codec().parse_ports, codec().parse_port_status, codec().parse_error):
        with suppress(ProtocolError):
            assert parse(body) is not None


DIALECT = OpenFlow13()


@given(whole_sites(modes=MODES), st.integers(1, 2**32 - 1), st.integers(0, 65535))
def test_a_template_gives_the_very_bytes_that_os_ken_does(site, xid, timeout):
    """One codec serves all examples, so most entries meet another's template."""
    entries = table_of(site.config, site.requests)
    for entry in (*entries[::5], *entries[-20:]):
        assert DIALECT.add(xid, entry, timeout) == DIALECT.encode_addition(xid, entry, timeout)


PORTS = st.integers(1, OpenFlow13.highest_port)


@st.composite
def any_entries(draw):
    version, proto = draw(st.sampled_from([4, 6])), draw(st.sampled_from([6, 17]))
    lengths = st.sampled_from([0, 1, 24, 32] if version == 4 else [0, 32, 127, 128])
    prefixes = st.tuples(st.ip_addresses(v=version), lengths).map(
        lambda pair: ip_network(pair, strict=False)
    )
    ports, mask = st.integers(0, 255).map(lambda n: n << 8), st.sampled_from([None, 0xFF00])
    match = Match(
        draw(st.none() | PORTS),
        src=draw(prefixes),
        dst=draw(prefixes),
        proto=proto,
        src_port=draw(st.none() | ports),
        dst_port=draw(ports),
        dst_port_mask=draw(mask),
    )
    outputs = st.lists(PORTS | st.builds(Group, st.integers(0, 2**31)), max_size=2)
    return Entry(draw(st.integers(0, 65535)), match, tuple(draw(outputs)))


@given(st.lists(any_entries(), min_size=5, max_size=10))
def test_a_template_serves_any_ports_groups_and_prefix_lengths(entries):
    for entry in entries:
        assert DIALECT.add(1, entry, 0) == DIALECT.encode_addition(1, entry, 0)


@given(st.integers(1, 2**32 - 1), any_entries(), st.integers(0, 254))
def test_the_other_requests_are_what_os_ken_makes_too(xid, entry, table):
    codec, cookie = OpenFlow13(), entry.cookie
    codec.table = table
    assert codec.add(xid, entry, 9) == codec.encode_addition(xid, entry, 9)
    assert codec.delete(xid, cookie, entry.place) == codec.encode_deletion(xid, cookie, entry.place)
    assert codec.read_request(xid, entry) == codec.encode_read(xid, cookie)


@pytest.mark.parametrize("version", CODECS)
def test_a_barrier_is_what_os_ken_makes(version):
    datapath = ofproto_protocol.ProtocolDesc(version)
    barrier = datapath.ofproto_parser.OFPBarrierRequest(datapath)
    barrier.set_xid(0x01020304)
    barrier.serialize()
    assert CODECS[version]().barrier(0x01020304) == barrier.buf
