"""The quick ways of reading and writing addresses agree with the standard library's."""

import ipaddress

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from spillway.api.values import parse_address, spell, spell_prefix
from spillway.core.entries import host_prefix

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
