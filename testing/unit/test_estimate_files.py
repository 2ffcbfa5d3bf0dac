"""How `spillway estimate` reads the files that real sites have."""

import codecs
import gzip
import os
import tempfile

import duckdb
import pytest

from spillway.estimate import files
from spillway.estimate.database import open_database
from spillway.estimate.transfers import Thresholds
from support.conn_logs import (
    GB,
    MB,
    answer,
    estimate,
    iso,
    json_lines,
    row,
    run,
    tsv,
    with_times,
    without,
    write,
)

ROWS = [
    row(0.123456, 400.5, 3 * GB, 5000, service="ssl,http"),
    row(7.999, 30.000001, 90, GB, client="2001:db8:2::a", server="2001:db8:1::1", port=1094),
    row(50, 20, GB, proto="udp", port=5000),
    row(51, None, 0, orig_bytes=None, resp_bytes=None, orig_ip_bytes=200, resp_ip_bytes=0),
    *(row(900 + n / 3, 0.25, 500, MB, port=9000) for n in range(60)),
]
SPELLINGS = {
    "json": json_lines(ROWS),
    "json with ISO times": json_lines(with_times(ROWS, iso)),
    "json in milliseconds": json_lines(with_times(ROWS, lambda at: round(at * 1e6) // 1000)),
    "json with underscores": json_lines(ROWS).replace(b'"id.', b'"id_'),
    "json with more keys": json_lines([each | {"geo": {"a": [1]}, "TS": 1} for each in ROWS]),
    "times with a zone": tsv(with_times(ROWS, lambda at: iso(at + 7200)[:-1] + "+0200")),
    "other order": tsv([dict(reversed(each.items())) for each in reversed(ROWS)]),
    "more columns": tsv([{"note": '"a,\\'} | each | {"vlan": 7} for each in ROWS]),
    "fewer columns": tsv(without(ROWS, "uid", "id.orig_p", "conn_state", "tunnel_parents")),
    "other separator": tsv(ROWS).replace(b"\t", b"|").replace(b"x09", b"x7c"),
    "other unset field": b"#unset_field\tNA\n" + tsv(ROWS).replace(b"\t-", b"\tNA"),
    "joined logs": tsv(ROWS[:2]) + tsv(without(ROWS[2:9], "uid")) + json_lines(ROWS[9:]),
    "windows": codecs.BOM_UTF8 + tsv(ROWS).replace(b"\n", b"\r\n"),
    "carriage returns": tsv(ROWS).replace(b"\n", b"\r"),
    "windows json": codecs.BOM_UTF8 + json_lines(ROWS).replace(b"\n", b"\r\n"),
    "empty lines": tsv(ROWS).replace(b"\n", b"\n\n \n\t\t\t\n"),
    "empty lines in json": json_lines(ROWS).replace(b"\n", b"\n\n \n"),
    "no last line end": json_lines(ROWS).rstrip(),
    "upper case": tsv(ROWS).replace(b"tcp", b"TCP").replace(b"db8", b"DB8"),
    "not UTF-8": tsv(ROWS).replace(b"SF", b"\xff\xfe"),
}


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    found = estimate(write(tmp_path_factory.mktemp("plain") / "conn.log", ROWS))
    assert (found["connections"], found["large"]["transfers"]) == (len(ROWS), 4)
    return found


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_answer(tmp_path, expected, spelling):
    assert estimate(write(tmp_path / "conn.log.gz", SPELLINGS[spelling])) == expected


def test_the_size_of_a_block_changes_nothing(tmp_path, expected, monkeypatch):
    monkeypatch.setattr(files, "BLOCK_BYTES", 2000)
    monkeypatch.setattr(files, "_PIECE_BYTES", 333)
    found = estimate(write(tmp_path / "conn.log", tsv(ROWS) + b"damaged\n"))
    assert answer(found) == answer(expected)
    assert found["input"]["damage"][0]["first_line"] == len(ROWS) + 5


def test_an_archive_of_zeekctl(tmp_path, expected):
    logs, spool = tmp_path / 'it\'s [a] "*?{b}" ts=1', tmp_path / "spool"
    first = write(logs / "2026-01-01/conn.00:00:00-01:00:00.log.gz", ROWS[:2])
    write(logs / "2026-01-01/conn.01:00:00-02:00:00.log.gz", json_lines(ROWS[2:20]))
    write(logs / "old/CONN.LOG.1.GZ", gzip.compress(tsv(without(ROWS[20:30], "uid"))))
    write(spool / "conn.log", ROWS[30:])
    (logs / "current").symlink_to(spool)
    (logs / "loop").symlink_to(logs)
    for other in ("conn-summary.00:00:00-01:00:00.log.gz", "conn_long.log", "dns.log"):
        write(logs / "2026-01-01" / other, ROWS)
    found = estimate(logs, first, logs / "current", spool / "conn.log")
    assert answer(found) == answer(expected)
    assert found["input"] == {"files": 4, "damaged_lines": 0, "damage": [], "problems": []}


def test_a_copy_of_a_log_is_skipped(tmp_path, expected):
    write(tmp_path / "conn.log", ROWS)
    write(tmp_path / "conn.log.gz", ROWS)
    found = estimate(tmp_path)
    assert answer(found) == answer(expected)
    assert "is a copy of" in found["input"]["problems"][0]
    write(tmp_path / "conn.log.gz", [*ROWS, row(5000, 1, 1)])
    assert estimate(tmp_path)["input"]["files"] == 2


@pytest.mark.parametrize("spell", [tsv, json_lines])
@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"ts": "noon"}, "ts is not a time"),
        ({"ts": "1e300"}, "ts is not a time"),
        ({"id.orig_h": "192.0.2.256"}, "id.orig_h is not an address"),
        ({"id.resp_h": "1:2:3:4::5:6:7:8"}, "id.resp_h is not an address"),
        ({"id.resp_p": 70000}, "id.resp_p is not a port"),
        ({"ts": "#N/A"}, "ts is not a time"),
        ({"proto": "tcp."}, "proto is not one of"),
        ({"duration": "nan"}, "duration is not"),
        ({"duration": 9e12}, "duration is not"),
        ({"orig_bytes": -5}, "orig_bytes is not a count"),
        ({"resp_ip_bytes": "many"}, "resp_ip_bytes is not a count"),
        ({"orig_bytes": 9 * 10**18, "orig_ip_bytes": None}, "petabyte"),
    ],
)
def test_a_row_with_a_bad_value_is_counted(tmp_path, expected, spell, change, fault):
    found = estimate(write(tmp_path / "conn.log", spell([ROWS[0], ROWS[0] | change, *ROWS[1:]])))
    assert answer(found) == answer(expected)
    [damage] = found["input"]["damage"]
    assert (damage["lines"], damage["first_line"]) == (1, 5 if spell is tsv else 2)
    assert fault in damage["fault"]


@pytest.mark.parametrize("spell", [tsv, json_lines])
def test_each_broken_line_is_counted_once(tmp_path, expected, spell):
    lines = spell(ROWS).splitlines()
    good = lines[5]
    broken = [
        *(good[:40], good[:-30], good + b"\t1\t2" + good, b"\0" * 500, b"\xff\xfe", b"[1]", b"7"),
        *(b'{"ts": {', b'"', b"x" * 5_000_000),
    ]
    for index, line in enumerate(broken):
        lines.insert(6 + 2 * index, line)
    log = write(tmp_path / "conn.log", b"\n".join([b"", *lines, good[:60]]))
    found = estimate(log)
    assert answer(found) == answer(expected)
    assert found["input"]["damaged_lines"] == len(broken) + 1
    assert found["input"]["damage"][0]["first_line"] == 8
    assert f"Skipped {len(broken) + 1} damaged lines." in run(log).stdout


def test_a_gzip_that_is_cut_short_gives_the_rows_before_the_cut(tmp_path):
    whole = gzip.compress(tsv([row(n, 1, n) for n in range(5000)]))
    (tmp_path / "conn.log.gz").write_bytes(whole[: len(whole) // 2])
    found = estimate(tmp_path)
    count = found["connections"]
    assert 2000 < count < 3000
    assert found["bytes"] == sum(range(count))
    assert "could not be read to its end" in found["input"]["problems"][0]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("conn.log", b"", "have no connections"),
        ("conn.log", tsv(ROWS).split(b"\n", 3)[3], "no #fields line"),
        ("conn.log", gzip.compress(tsv(ROWS)), "named *.gz"),
        ("conn.log", tsv(ROWS).decode().encode("utf-16"), "UTF-8"),
        ("conn.log", tsv(without(ROWS, "id.resp_h")), "no column id.resp_h"),
        ("conn.log", b'{"ts": 1, "query": "example.org"}', "not a conn.log"),
        ("conn.log", tsv(with_times(ROWS, lambda _: "noon")), "line 4: ts is not a time"),
        ("conn.log.zst", b"", "only plain and gzipped"),
        ("dns.log", b"", "there is no conn.log in"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unusable_log_is_an_error_that_names_the_cause(tmp_path, name, content, message):
    write(tmp_path / name, content)
    assert message in run(tmp_path, status=1).stderr


def test_a_pipe_and_a_broken_link_are_named(tmp_path):
    os.mkfifo(tmp_path / "conn.log")
    (tmp_path / "conn.1.log").symlink_to("gone")
    said = run(tmp_path, status=1).stderr
    assert "not a regular file" in said
    assert "No such file" in said


def test_nothing_is_left_behind(tmp_path, monkeypatch):
    scratch = tmp_path / "it's scratch"
    scratch.mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    log = write(tmp_path / "conn.log", ROWS)
    estimate(log)
    assert set(tmp_path.rglob("*")) == {log, scratch}


def test_duckdb_can_read_no_other_file(tmp_path):
    log = write(tmp_path / "conn.log", ROWS)
    with (
        open_database(tmp_path / "own", Thresholds()) as database,
        pytest.raises(duckdb.PermissionException),
    ):
        list(database.changes_by_second(log))
