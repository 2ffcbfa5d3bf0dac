"""What `spillway estimate` works out from logs whose right answers are known."""

import random
import sys
from collections import Counter

import pytest

from spillway.backends.openflow.shunt_entries import guard_of, shunt_entries
from spillway.estimate import gain, transfers
from spillway.estimate.load import SECOND
from spillway.estimate.transfers import Connection, Service, Thresholds, find_transfers
from spillway.model.shunt import Key, Shunt
from support import sites
from support.conn_logs import GB, MB, MIDNIGHT, NODE, PEER, estimate, outcomes, row, run, write
from support.sites import bypass, flow


@pytest.fixture
def of(tmp_path):
    return lambda rows, *options: estimate(write(tmp_path / "conn.log", rows), *options)


def test_one_transfer_among_small_connections(of):
    small = [row(n, 1, 1000, 999_000, server=f"203.0.113.{n}") for n in range(200)]
    found = of([*small, row(600, 180, 1800 * MB, service="ssl")])
    assert (found["connections"], found["bytes"]) == (201, 2 * GB)
    assert found["large"] == {"transfers": 1, "connections": 1, "bytes": 1800 * MB, "share": 0.9}
    assert outcomes(found["possible"]) == {"bypass": 1790 * MB, "before_threshold": 10 * MB}
    assert found["possible"]["firewall"] == found["possible"]["sensors"]
    assert found["possible"]["firewall"] == {
        "bytes": 1790 * MB,
        "share": 0.895,
        "peak_bits_per_second": 80 * MB,
        "peak_at": MIDNIGHT + 660,
        "remaining_peak_bits_per_second": 8 * MB,
    }
    [pair], [service] = found["pairs"], found["services"]
    assert (pair["client"], pair["server"], pair["local"]) == (NODE, PEER, "client")
    assert (service["port"], service["protocols"], service["bytes"]) == (443, ["ssl"], 1800 * MB)
    assert {e["least_bytes"]: e["connections"] for e in found["sizes"] if e["bytes"]} == {
        MB: 200,
        GB: 1,
    }


def test_short_connections_count_together_only_for_one_service(of):
    together = [row(n, 1, 0, MB) for n in range(100)]
    other_ports = [row(n, 1, 0, MB, port=2000 + n) for n in range(100)]
    too_far_apart = [row(10 * n, 1, 0, MB, port=80) for n in range(100)]
    udp = [row(n, 1, 0, MB, proto="udp") for n in range(100)]
    found = of(together + other_ports + too_far_apart + udp)
    assert found["large"] == {"transfers": 1, "connections": 100, "bytes": 100 * MB, "share": 0.25}
    assert outcomes(found["possible"]) == {"bypass": 90 * MB, "before_threshold": 10 * MB}
    assert found["possible"]["switch"]["shunts"] == 1


def test_slow_streams_pass_the_threshold_only_together(of):
    found = of([row(0, 1000, 100 * MB, port=22)] + [row(0, 1000, 100 * MB)] * 4)
    assert outcomes(found["possible"]) == {
        "bypass": 390 * MB,
        "before_threshold": 10 * MB,
        "unrecognised": 100 * MB,
    }


def test_a_shunt_outlasts_its_transfer_by_the_idle_timeout(of):
    reused = [row(0, 10, GB), row(309, 10, GB)]
    earned_twice = [row(0, 10, GB, port=22), row(311, 10, GB, port=22)]
    found = of([*reused, *earned_twice, row(100, 10, GB, proto="udp"), row(990, 10, 1)])
    assert outcomes(found["possible"])["before_threshold"] == 40 * MB
    assert found["possible"]["switch"] == {
        "shunts": 4,
        "peak_shunts": 3,
        "peak_entries": 10,
        "max_entries": 20,
        "peak_shunts_per_second": 2,
        "peak_changes_per_second": 16,
        "mean_changes_per_second": (3 * 12 + 8) / 1000,
    }


@pytest.mark.parametrize("proto", ["tcp", "udp"])
def test_entries_are_counted_as_the_controller_makes_them(proto):
    request = bypass(flow().model_copy(update={"proto": proto}))
    shunt = Shunt(Key("zeek", "a"), request, "campus", "a", 0.0, 60.0, None)
    entries = shunt_entries(shunt, sites.config().domains["campus"], tcp_flags=True)
    assert len(entries) == gain.ENTRIES[proto]
    assert 2 * len({guard_of(each).match for each in entries}) == gain.GUARD_CHANGES


def test_a_busy_service_gives_the_same_answer_in_parts(of, monkeypatch):
    rows = [row(n, 3, 0, MB) for n in range(300)]
    whole = of(rows)
    monkeypatch.setattr(transfers, "MAX_PART", 7)
    assert of(rows) == whole


def random_connections(chance):
    starts = sorted(chance.randrange(2000) for _ in range(chance.randrange(1, 60)))
    for start in starts:
        seconds, size = chance.choice([1, 5, 50, 400]), chance.choice([1, 1, 2, 3, 4, 12]) * MB
        yield start, seconds, size


@pytest.mark.parametrize("seed", range(5))
def test_the_threshold_is_passed_when_a_count_by_the_second_says_so(seed):
    chance, passed = random.Random(seed), 0
    for _ in range(40):
        given = list(random_connections(chance))
        by_second = Counter()
        for start, seconds, size in given:
            by_second.update(dict.fromkeys(range(start, start + seconds), size // seconds))
        sums = (sum(by_second[at - n] for n in range(1, 61)) for at in range(2500))
        expected = next((at for at, size in enumerate(sums) if size >= 10 * MB), None)
        connections = [
            Connection(at * SECOND, (at + n) * SECOND, size, size, True, 1, "", None, None)
            for at, n, size in given
        ]
        found = list(find_transfers(Service(NODE, PEER, 443, "tcp"), connections, Thresholds()))
        first = min((each.passes_at for each in found if each.passes_at), default=None)
        assert first is expected or expected - 1 <= first / SECOND <= expected
        kept = Counter(each for transfer in found for each in transfer.connections)
        assert Counter(c for c in connections if c.size >= 10 * MB) <= kept <= Counter(connections)
        passed += expected is not None
    assert 0 < passed < 40


def test_the_database_drops_no_service_that_passes(of):
    chance, rows, expected = random.Random(1), [], 0
    for port in range(1, 200):
        connections = []
        for at, seconds, size in random_connections(chance):
            size = min(size, 4 * MB)
            rows.append(row(at, seconds, size, port=port))
            span = at * SECOND, (at + seconds) * SECOND
            connections.append(Connection(*span, size, size, True, 1, "", None, None))
        found = find_transfers(Service(NODE, PEER, port, "tcp"), sorted(connections), Thresholds())
        expected += sum(each.bytes for transfer in found for each in transfer.connections)
    assert of(rows)["large"]["bytes"] == expected > 0


def test_a_payload_that_the_ip_bytes_contradict_is_replaced(of):
    too_high = row(0, 1, 0, orig_bytes=2**64 - 1, orig_pkts=10, orig_ip_bytes=1400)
    too_low = row(0, 9, 0, port=22, orig_pkts=MB, orig_ip_bytes=1040 * MB)
    some_loss = row(0, 9, GB, port=23, orig_ip_bytes=700 * MB)
    unset = row(0, 1, 0, port=24, orig_bytes=None, orig_pkts=1, orig_ip_bytes=60)
    found = of([too_high, too_low, some_loss, unset])
    assert (found["bytes"], found["corrected_connections"]) == (2 * GB + 1020, 2)
    assert "IP bytes" in found["notes"][0]


def test_a_shunted_connection_counts_by_its_payload(of):
    seen = {"orig_pkts": 7000, "orig_ip_bytes": 10 * MB}
    rows = [
        row(0, 9, GB, **seen, spillway_shunt="S1"),
        row(0, 9, GB, port=22, **seen, spillway_shunt=None),
        row(0, 9, 0, port=23, orig_bytes=2**64 - 1, **seen, spillway_shunt="S2"),
    ]
    found = of(rows)
    assert (found["bytes"], found["corrected_connections"]) == (GB + 2 * 9_720_000, 2)


def test_a_connection_without_a_duration_is_noted(of):
    found = of([row(0, None, GB)])
    assert outcomes(found["possible"]) == {"bypass": 990 * MB, "before_threshold": 10 * MB}
    assert "no duration: 1" in found["notes"][0]


def test_only_transfers_across_the_border_gain(of):
    hosts = [
        *[(NODE, PEER), ("2001:db8:2::1", "2001:db8:1::1"), (NODE, "192.0.2.11")],
        *[(PEER, "203.0.113.1"), (NODE, "239.1.1.1")],
    ]
    rows = [row(0, 10, GB, client=client, server=server) for client, server in hosts]
    by_columns = of(rows)
    assert outcomes(by_columns["possible"])["not_crossing"] == 3 * GB
    assert "$local_nets=set([2001:db8:1::1]/128)" in by_columns["starting_policy"]
    assert by_columns["starting_policy"].count("Spillway::Policy(") == 2
    for flag in (None, False):
        blind = [each | {"local_orig": flag, "local_resp": flag} for each in rows]
        assert of(blind, "--local", "192.0.2.0/24, 2001:db8:1::/48", "--local", NODE) == by_columns
        assert "--local" in of(blind)["notes"][0]
    assert "Check --local" in of(rows, "--local", "10.0.0.0/8")["notes"][0]


def test_the_largest_pairs_are_listed_with_their_ports(of):
    many = [row(0, 1, (20 + n) * MB, server=f"203.0.113.{n}") for n in range(50)]
    streams = [row(0, 1, GB, port=port) for port in (22, *range(50000, 50010))]
    found = of(many + streams, "--limit", 2)
    assert [(each["server"], each["ports"]) for each in found["pairs"]] == [
        (PEER, ["22", "50000-50009"]),
        ("203.0.113.49", ["443"]),
    ]
    assert (found["more_pairs"], found["more_services"]) == (49, 10)
    assert found["services"][0]["pairs"] == 50


def test_the_threshold_can_be_set(of):
    found = of([row(0, 10, 50 * MB), row(0, 10, GB, port=22)], "--threshold", "100MB")
    assert outcomes(found["possible"]) == {"bypass": 900 * MB, "before_threshold": 100 * MB}


def test_logs_without_a_large_transfer_or_a_byte(tmp_path):
    log = write(tmp_path / "conn.log", [row(0, None, 0)])
    assert "Large transfers: 0.0%" in run(log).stdout
    assert "Nothing would leave" in run(log, "--html").stdout
    assert "no listed pair" in run(log, "--starting-policy", status=1).stderr


def test_text_from_a_log_stays_text(tmp_path):
    text = '<script>x</script>"); system("id\x1b[2J[/b]'
    rows = [row(0, 10, GB, service=text), row(0, 10, GB, server=f"{PEER}/0), {text}")]
    log = write(tmp_path / "<img src=x>.log", rows)
    page, plain = run(log, "--html").stdout, run(log).stdout
    assert "&lt;script&gt;" in page
    assert "&lt;img" in page
    assert "\x1b" not in page + plain
    assert not any(each in page for each in ("<script", "<img", "http:", "https:"))
    assert "system" not in run(log, "--starting-policy").stdout


def test_a_long_run_shows_progress_beside_its_output(tmp_path, monkeypatch):
    monkeypatch.setattr("spillway.cli.estimate.PROGRESS_INTERVAL", 0)
    result = run(write(tmp_path / "conn.log.gz", [row(0, 10, GB)]), "--json")
    assert "Reading the logs: 100%" in result.stderr
    assert result.stdout.startswith("{")


def test_without_duckdb_the_error_says_how_to_install_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "duckdb", None)
    log = write(tmp_path / "conn.log", [row(0, 10, GB)])
    assert 'pip install ".[estimate]"' in run(log, status=1).stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--json --html", "only one of"),
        ("--threshold ten", "such as 100MB"),
        ("--threshold 1GB --deployed", "its own threshold"),
        ("--local 192.0.2.1/24", "host bits are set"),
    ],
)
def test_bad_options(tmp_path, options, message):
    assert message in run(tmp_path, *options.split(), status=2).stderr
