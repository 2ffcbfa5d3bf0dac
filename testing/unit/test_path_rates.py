"""From counters to the rate on each path."""

from spillway.backends.openflow.actions import Group
from spillway.backends.openflow.counters import WINDOW, Traffic, Way
from spillway.backends.openflow.domain_rates import path_rates
from spillway.backends.openflow.entries import Band, Entry, Match
from spillway.model.links import Direction
from support import sites

OLD, NEW = (Entry(Band.BYPASS, Match(1, src_port=port), (3,), Direction.OUT) for port in (1, 2))


def read(traffic, now, counts, skipped=()):
    for entry, count in counts.items():
        traffic.observe(entry, count)
    traffic.end_reading(now, {e.cookie for e in skipped})
    rates = traffic.rates()
    return None if rates is None else sum(rates.values()) / 8


def test_what_passed_before_the_first_reading_is_no_rate():
    traffic = Traffic()
    assert read(traffic, 0, {OLD: 10**9}, skipped=[NEW]) is None
    assert read(traffic, 1, {OLD: 10**9 + 50, NEW: 10**9}) == 50
    traffic.clear()
    assert read(traffic, 2, {OLD: 10**10}) is None


def test_new_restarted_and_short_lived_entries_count():
    traffic = Traffic()
    read(traffic, 0, {OLD: 1000})
    assert read(traffic, WINDOW, {OLD: 40, NEW: 400}) == 440 / WINDOW
    # This is the entry's last reading, as it is withdrawn.
    traffic.observe(NEW, 1200, gone=True)
    assert read(traffic, 2 * WINDOW, {OLD: 40}) == 800 / WINDOW
    assert read(traffic, 3 * WINDOW, {OLD: 40, NEW: 2000}) == 2000 / WINDOW
    assert read(traffic, 4 * WINDOW, {OLD: 40, NEW: 2000}) == 0


def test_a_cluster_that_has_failed_open_shows_as_direct():
    domain = sites.config(sites.CLUSTER).domains["campus"]
    ways = {Way(1, Band.ASSIGNMENT, (Group(9), 7), False): 5.0}
    working, failed = (path_rates(domain, ways, {9: port}) for port in (21, 3))
    assert (working.firewall, working.direct, working.groups) == (5, 0, {"a": 0, "b": 5})
    assert (failed.firewall, failed.direct, failed.wan) == (0, 5, 5)


def test_domains_on_one_switch_are_kept_apart():
    domains = sites.config(sites.TOML + sites.SECOND_DOMAIN).domains
    ways = {Way(12, Band.BLOCK, (), True): 7.0, Way(3, Band.BLOCK, (), True): 2.0}
    assert [path_rates(domain, ways, {}).blocked for domain in domains.values()] == [2, 7]
