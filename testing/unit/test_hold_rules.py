"""What a hold's target is, which requests undo a revoke, and a shunt's rate."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spillway.api.holds import Target, parse_target
from spillway.api.values import parse_network
from spillway.backends.openflow.counters import RateEstimator
from spillway.model.hold import parties, undoes
from support.sites import block, bypass, flow, whitelist


@pytest.mark.parametrize(
    ("text", "target"),
    [
        ("all", Target()),
        (" ALL ", Target()),
        ("192.0.2.10", Target(prefix=parse_network("192.0.2.10/32"))),
        ("0.0.0.0/0", Target(prefix=parse_network("0.0.0.0/0"))),
        ("2001:DB8::/32", Target(prefix=parse_network("2001:db8::/32"))),
        ("project-x", Target(policy="project-x")),
        ("1000genomes", Target(policy="1000genomes")),
        ("lhc/atlas v1.2", Target(policy="lhc/atlas v1.2")),
        ("policy:all", Target(policy="all")),
        ("policy:10.1", Target(policy="10.1")),
    ],
)
def test_targets(text, target):
    assert parse_target(text) == target


@pytest.mark.parametrize(
    "text",
    [
        *("192.0.2", "192.0.2.256", "192.0.2.1/24", "192.0.2.0/33", "192.0.2.0/", "192,0.2.1"),
        *("l92.0.2.1", "192.0.2.1O", "192.0.2.*", "10/8", "192.0.2.10:2811", "192.0.2.1-9"),
        *("2001:db8/32", "2001:db8:1", "2001:db8::g", "[2001:db8::1]", "", " ", "policy:"),
    ],
)
def test_a_mistyped_prefix_is_no_policy(text):
    with pytest.raises(ValueError, match=r"prefix|host bits"):
        parse_target(text)


@given(st.text("al:./1 policy", min_size=1) | st.sampled_from(["all", "policy:x", "::1"]))
def test_every_policy_can_be_named(name):
    assert parse_target(str(Target(policy=name))) == Target(policy=name)


FILE = {"policy": "p", "user": "alice", "path": "/a"}


@pytest.mark.parametrize(
    ("revoked", "asked", "undone"),
    [
        (bypass(), bypass(), True),
        (bypass(), whitelist(flow(None)), True),
        (bypass(flow(None)), bypass(flow(50000, 7, "198.51.100.20", "192.0.2.10")), True),
        *((bypass(flow(vlan=30)), bypass(flow(vlan=vlan)), True) for vlan in (None, 0, 40)),
        (bypass(), bypass(flow(vlan=30)), True),
        (bypass(), bypass(flow(proto="udp")), False),
        (bypass(policy="netfilter"), bypass(flow(7), policy="netfilter"), False),
        (bypass(**FILE), bypass(flow(7, 8), policy="p"), True),
        (bypass(**FILE), bypass(flow(7, 8), policy="q", user="alice"), False),
        (bypass(**FILE), bypass(flow(7, 8), policy="p", user="bob"), False),
        (bypass(**FILE), bypass(flow(resp_h="198.51.100.21"), **FILE), False),
        (bypass(), block(flow()), False),
        (block(flow(), **FILE), block(flow(7, 8), **FILE), False),
        (block(), block(), True),
    ],
)
def test_what_would_undo_a_revoke(revoked, asked, undone):
    assert (parties("d", asked) == parties("d", revoked) and undoes(asked, revoked)) == undone


@pytest.mark.parametrize(
    ("readings", "rates"),
    [
        # What an entry carried before it was first read, as before a restart, is no rate.
        ([(900, 10**12), (901, 10**12 + 500), (902, 10**12 + 2000)], [None, 8000]),
        ([(0, 0), (2, 2000), (4, 2000)], [8000, 0]),
        # The counter starts again.
        ([(0, 5000), (2, 7000), (4, 100), (6, 1100)], [8000, None, 4000]),
        # A renewal keeps the counter, and makes the entry young.
        ([(50, 0), (52, 2000), (0.1, 10**6), (2.1, 10**6 + 500)], [8000, 8000, 2000]),
    ],
)
def test_a_rate_comes_only_from_two_readings_of_one_counter(readings, rates):
    gauge = RateEstimator(*readings[0])
    assert [(gauge.observe(*each), gauge.rate)[1] for each in readings[1:]] == rates
