"""What a client may ask for."""

import pytest

from spillway.api.messages import Refusal
from spillway.model.shunt import Key, Shunt
from spillway.shunts import limits
from spillway.util.rate_limit import RateLimit
from support import sites
from support.sites import EARLY, TOML, block, bypass, flow, whitelist, with_keys

TWO_DOMAINS = TOML + sites.SECOND_DOMAIN


def zeek(keys):
    return with_keys(TOML, "clients.zeek", keys)


def admit(toml, name, request):
    config = sites.config(toml)
    limits.lifetime_of(config.clients[name], request)
    return limits.admit(config, config.clients[name], request)


@pytest.mark.parametrize(
    ("toml", "client", "request_", "code", "reason"),
    [
        (TOML, "viewer", bypass(), "forbidden", "only read"),
        (TOML, "zeek", block(), "forbidden", "may not block"),
        (
            TOML,
            "zeek",
            bypass(flow(orig_h="198.51.100.9")),
            "forbidden",
            "no address in a local prefix",
        ),
        (TOML, "admin", bypass(flow(resp_h="192.0.2.200")), "forbidden", "both hosts are local"),
        (TOML, "admin", bypass(flow(resp_h="224.0.0.5")), "forbidden", "not a routed unicast"),
        (TOML, "zeek", bypass(flow(None, None)), "too_wide", "at least one port"),
        (TOML, "zeek", whitelist(flow(None, None)), "too_wide", "at least one port"),
        (TOML, "zeek", bypass(flow(None, proto="udp")), "too_wide", "UDP"),
        (TOML, "zeek", bypass(flow(None)), "too_wide", "early_bypass is off"),
        (TOML, "admin", bypass(flow(None, None)), "too_wide", "early_bypass is off"),
        (zeek("open_ports = 0"), "zeek", bypass(flow(None)), "too_wide", "both ports"),
        (zeek('local_nets = ["192.0.2.0/29"]'), "zeek", bypass(), "forbidden", "local_nets"),
        (
            zeek('never_bypass = ["198.51.100.0/24"]'),
            "zeek",
            whitelist(),
            "forbidden",
            "never_bypass",
        ),
        (zeek('max_lifetime = "1h"'), "zeek", bypass(lifetime=3601), "forbidden", "at most 1h"),
        (TOML, "other", block(permanent=True), "forbidden", "cannot be permanent"),
        (TOML, "other", block("198.51.100.0/24"), "too_wide", "/32"),
        (TOML, "other", block("fe80::/64"), "forbidden", "not a routed unicast"),
        (TOML, "other", block("224.0.0.5"), "forbidden", "not a routed unicast"),
        (
            with_keys(TOML, "clients.other", 'local_nets = ["192.0.2.0/29"]'),
            "other",
            block(),
            "forbidden",
            "198.51.100.66/32 is outside this client's local_nets",
        ),
        (TOML, "other", block("2001:db8:2::/48"), "too_wide", "/64"),
        (TOML, "admin", block("0.0.0.0/0"), "too_wide", "/8"),
        (
            with_keys(TOML, "domains.campus", 'never_block = ["198.51.100.53"]'),
            "admin",
            block("198.51.100.0/24"),
            "forbidden",
            "198.51.100.53/32 is listed in never_block",
        ),
        (TWO_DOMAINS, "admin", block(), "invalid", "name one of campus, annex"),
        (TWO_DOMAINS, "admin", bypass(domain="annex"), "forbidden", "no address in a local prefix"),
        (
            zeek('domains = ["annex"]') + sites.SECOND_DOMAIN,
            "zeek",
            bypass(),
            "forbidden",
            "no address",
        ),
        (TOML, "admin", bypass(domain="moon"), "forbidden", "this client has: campus"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 50 else "",
)
def test_refused(toml, client, request_, code, reason):
    with pytest.raises(Refusal, match=reason) as refusal:
        admit(toml, client, request_)
    assert refusal.value.code == code


@pytest.mark.parametrize(
    ("toml", "client", "request_", "domain"),
    [
        (TOML, "zeek", bypass(), "campus"),
        (TOML, "zeek", bypass(flow(proto="udp")), "campus"),
        (EARLY, "zeek", bypass(flow(None)), "campus"),
        (EARLY, "admin", bypass(flow(None, None)), "campus"),
        (TOML, "admin", block("198.51.100.0/24", permanent=True), "campus"),
        (TOML, "other", block(flow(resp_h="192.0.2.200")), "campus"),
        (TWO_DOMAINS, "zeek", bypass(flow(orig_h="203.0.113.7")), "annex"),
        (TWO_DOMAINS, "admin", block(domain="annex"), "annex"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 50 else "",
)
def test_admitted(toml, client, request_, domain):
    assert admit(toml, client, request_) == domain


def test_a_burst_is_allowed_and_then_the_rate():
    limit = RateLimit(rate=10, burst=3)
    times = 100.0, 100.0, 100.0, 100.11, 100.15, 100.21
    assert [limit.allow(now) for now in times] == [True, True, True, True, False, True]


def test_a_block_outlives_its_client_and_a_bypass_does_not():
    def stored(request):
        return Shunt(Key("gone", "a"), request, "campus", None, 0.0, 60.0, None)

    limits.readmit(sites.config(), stored(block()))
    with pytest.raises(Refusal, match="no client gone"):
        limits.readmit(sites.config(), stored(bypass()))
