"""Reading OpenFlow from a peer that may send anything."""

import struct
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spillway.openflow import codec


def message(kind, body=b"", version=4):
    return struct.pack("!BBHI", version, kind, 8 + len(body), 7) + body


@given(st.lists(st.binary(max_size=40), max_size=5), st.integers(1, 30))
def test_messages_come_out_whole_however_the_stream_is_cut(bodies, size):
    stream, framer = b"".join(message(2, body) for body in bodies), codec.Framer()
    found = [m for at in range(0, len(stream), size) for m in framer.feed(stream[at : at + size])]
    assert [m.body for m in found] == bodies


@pytest.mark.parametrize(
    "data", [b"GET / HTTP/1.1\r\n", b"\x04\x02\x00\x07\0\0\0\0", message(2, version=1)]
)
def test_what_is_not_openflow_1_3_is_garbled(data):
    with pytest.raises(codec.Garbled):
        list(codec.Framer().feed(data))


@pytest.mark.parametrize(
    ("version", "bitmap", "offered"),
    [(4, None, True), (6, None, True), (1, None, False), (6, 0x50, True), (6, 0x42, False)],
)
def test_version_negotiation(version, bitmap, offered):
    body = b"" if bitmap is None else struct.pack("!HHI", 1, 8, bitmap)
    assert codec.offers_our_version(codec.Message(version, 0, 0, body)) is offered


@given(st.integers(0, 200), st.integers(0, 40), st.binary(min_size=0, max_size=120))
def test_a_damaged_table_is_garbled_or_yields_no_more_rows_than_fit(length, match_length, rest):
    body = bytes(8) + struct.pack("!H48xH", length, match_length) + rest
    with suppress(codec.Garbled):
        assert len(list(codec.parse_rows(body))) <= len(body) // 48
