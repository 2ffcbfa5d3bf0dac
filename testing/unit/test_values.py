"""The quick ways of reading, writing and finding addresses agree with the standard library's."""

import ipaddress

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from spillway.api.values import parse_address, spell, spell_prefix
from spillway.util.prefix_map import PrefixMap, host_prefix

OCTETS = st.integers(0, 300).map(str) | st.text("0123456789x +-\n\0\u0663", max_size=4)


@given(st.lists(OCTETS, min_size=1, max_size=5).map(".".join))
@example("192.0.2.10")
@example("192.0.2.010")
@example("192.0.2")
@example("192.0.2.10\0")
@example("192.0.2.10 ")
@example("192.0.2.\ud800")
def test_an_address_is_read_as_ipaddress_reads_it(text):
    try:
        expected = ipaddress.ip_address(text)
    except ValueError:
        with pytest.raises(ValueError, match="expected an address"):
            parse_address(text)
    else:
        assert parse_address(text) == expected


@given(st.ip_addresses(), st.integers(0, 32))
def test_it_is_written_as_ipaddress_writes_it(address, length):
    prefix = ipaddress.ip_network((address, length), strict=False)
    assert (spell(address), spell_prefix(prefix)) == (str(address), str(prefix))
    assert host_prefix(address) == ipaddress.ip_network(address)


@given(st.lists(st.tuples(st.ip_addresses(), st.integers(0, 32)), max_size=8))
@example([(ipaddress.ip_address("0.0.0.1"), 32), (ipaddress.ip_address("255.0.0.0"), 1)])
@example([(ipaddress.ip_address("::"), 32)])
def test_a_map_finds_the_prefix_that_holds_an_address(drawn):
    prefixes = []
    for prefix in (ipaddress.ip_network(each, strict=False) for each in drawn):
        if not any(prefix.overlaps(other) for other in prefixes):
            prefixes.append(prefix)
    found = PrefixMap({prefix: prefix for prefix in prefixes})
    edges = {int(p[end]) + step for p in prefixes for end in (0, -1) for step in (-1, 0, 1)}
    for kind, bits in ((ipaddress.IPv4Address, 32), (ipaddress.IPv6Address, 128)):
        for address in (kind(edge % 2**bits) for edge in edges | {0}):
            assert found.get(address) == next((p for p in prefixes if address in p), None)
