"""`spillway report` on logs that the test writes."""

import csv
import io
import re

import pytest

from support.log_files import DAY, PEER, bypass, connection, run_on, status, step, write_log

SPAN = ("--since", "2026-03-13T00:00Z", "--until", "2026-03-14T00:00Z")
OTHER = {"resp_h": "203.0.113.5", "peer": "203.0.113.5"}
FORMULA, MARKUP = "=cmd|' /C calc'!A0", '/<script>alert("é")</script>'


@pytest.fixture
def logs(tmp_path):
    no = {"code": "paths", "reason": "outside", "policy": "near"}
    rows = [
        *bypass(100, 200, 1000, "S1", user="alice", path="/a"),
        step(150, "kept", shunt_id="S1", user="alice", path="/b"),
        *bypass(300, 400, 20, "S2", user=FORMULA, path="/c", uid="C2", resp_p=2),
        *bypass(300, 400, 30, "S3", user=FORMULA, path="/c", uid="C3", resp_p=2, orig_p=3),
        *bypass(500, 600, 4000, "S4", policy="two", uid="C4", **OTHER),
        step(
            600,
            "revoked",
            shunt_id="S4",
            policy="two",
            uid="C4",
            code="intel",
            reason="bad",
            **OTHER,
        ),
        *bypass(700, 800, 999, "S5", action="whitelist", uid="C5", resp_p=5),
        *bypass(-200, -100, 999, "S6", uid="C6", resp_p=6),
        *bypass(850, 860, 0, "S7", uid="C7", resp_p=7, orig_p=None),
        step(900, "declined", uid="C8", resp_p=8, path=MARKUP, **no),
        step(920, "declined", uid="C8", resp_p=8, path="/next", **no),
        step(950, "declined", uid="C9", resp_p=9, **no),
        step(960, "declined", uid="C10", resp_p=10, policy="guests", code="inspect"),
    ]
    write_log(tmp_path / "spillway.log", rows)
    policies = ["one", "two", "near", "guests", "unused"]
    write_log(tmp_path / "spillway_status.log", [status(0, 80000, 0, policies)])
    write_log(
        tmp_path / "conn.log",
        [
            connection(500, 200, 70, uid="C4", resp_h=OTHER["resp_h"]),
            connection(899, 50, 600, uid="C8", resp_p=8),
            connection(899, 50, 300, uid="Cstream", resp_p=8, orig_p=2),
            connection(5000, 50, 10**9, uid="Clater", resp_p=8),
            connection(959, 5, 5, uid="C10", resp_p=10),
        ],
    )
    return tmp_path


def test_the_sums(logs):
    found = run_on(logs, "report", "--json", *SPAN)

    def table(name, *columns):
        return [tuple(row[column] for column in columns or row) for row in found[name]]

    assert (found["bytes"], found["bytes_complete"]) == (5050, False)
    assert list(found["transfers"].values()) == [3, 1, 4, 0, 1, 0]
    assert table("by_policy") == [("two", 1, 4000), ("one", 3, 1050)]
    assert table("by_peer") == [("203.0.113.5", 1, 4000), (PEER, 3, 1050)]
    assert table("by_user") == [("", 1, 4000), ("alice", 2, 1000), (FORMULA, 1, 50)]
    assert sum(period["bytes"] for period in found["over_time"]) == 5050
    assert table("revokes", "at", "by", "code", "reason") == [(DAY + 600, "Zeek", "intel", "bad")]
    assert found["holds"] is None
    assert table("never_matched") == [("near", 3), ("unused", 0)]
    assert table("largest_misses", "uid", "bytes", "files", "code") == [
        ("C8", 900, 2, "paths"),
        ("C4", 70, 1, "intel"),
        ("C10", 5, 1, "inspect"),
        ("C9", None, 1, "paths"),
    ]


def test_a_bypass_with_no_count_yet_is_not_taken_for_zero(tmp_path):
    write_log(tmp_path / "spillway.log", bypass(100, 200, 0)[:2])
    assert "at least 0 bytes" in run_on(tmp_path, "report", *SPAN)


def test_csv_stays_text(logs):
    rows = list(csv.DictReader(io.StringIO(run_on(logs, "report", "--csv", *SPAN))))
    assert [(r["user"], r["bytes"]) for r in rows if r["section"] == "by_user"][-1] == (
        f"'{FORMULA}",
        "50",
    )
    assert {row["section"] for row in rows} == {
        *("transfers", "total", "by_policy", "by_peer", "by_user", "miss", "revoke"),
        *("never_matched", "gap", "note"),
    }


def test_the_page_has_charts_keeps_text_as_text_and_loads_nothing(logs):
    page = run_on(logs, "report", "--html", *SPAN)
    assert "/&lt;script&gt;alert(" in page
    assert not re.search(r"<script|src=|href=|url\(", page)
    assert re.findall(r'<rect [^>]*class="(\w+)"', page) == ["gap", "bar"]
    assert 'style="width: 26.2%"' in page


def test_text_says_how_many_rows_it_leaves_out(logs):
    text = run_on(logs, "report", "--limit", "1", *SPAN)
    assert "Around the firewall: at least 5.0 kB" in text
    assert "For 2 more, give --limit" in text
