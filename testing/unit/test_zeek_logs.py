"""Zeek's logs read the same in every form, and what they lack is said."""

import gzip
import time

import pytest

from support.log_files import (
    DAY,
    as_iso_json,
    as_json,
    as_tsv,
    bypass,
    connection,
    run_on,
    status,
    step,
    write_log,
)

HOUR = ("--since", "2026-03-13T00:00Z", "--until", "2026-03-13T01:00Z")
ODD = "/data/données\\1\t,\n.bam"
ROWS = {
    "spillway": [
        *bypass(100, 200, 5000, path=ODD, user="alice"),
        step(2000, "declined", uid="Cno", resp_p=50001, path="/x", code="paths", reason="outside"),
    ],
    "spillway_status": [status(0, 1800, 3, ["one", "a,b"]), status(1800, 3600, 1)],
    "conn": [connection(1999, 50, 777, uid="Cno", resp_p=50001)],
}


def write_all(folder, form=as_tsv, name="{}.log"):
    for log, rows in ROWS.items():
        write_log(folder / name.format(log), rows, form)
    return folder


def report(folder, *span):
    return run_on(folder, "report", "--json", *(span or HOUR))


def in_milliseconds(rows):
    return as_json(r | {k: int(r[k] * 1000) for k in ("ts", "since") if k in r} for r in rows)


@pytest.mark.parametrize(
    ("form", "name"),
    [
        (as_json, "{}.log"),
        (as_iso_json, "{}.json.gz"),
        (in_milliseconds, "{}.2026-03-13-00-00-00.log"),
        (as_tsv, "2026-03-13/{}.00:00:00-01:00:00-logger-1.log.gz"),
        (lambda rows: "\ufeff" + as_tsv(rows).replace("\n", "\r\n\r\n"), "{}.log"),
        (lambda rows: "".join(as_tsv([row]) for row in rows).rstrip(), "{}.log"),
        (lambda rows: as_json(rows).replace('"id.', '"id_'), "{}__2026-03-13-00-00-00__.log"),
    ],
    ids=range(7),
)
def test_every_form_gives_the_same_report(tmp_path, form, name):
    clean = report(write_all(tmp_path / "clean"))
    assert (clean["bytes"], clean["gaps"], clean["largest_misses"][0]["bytes"]) == (5000, [], 777)
    assert [each["policy"] for each in clean["never_matched"]] == ["a,b"]
    assert report(write_all(tmp_path / "other", form, name)) == clean
    assert run_on(tmp_path / "other", "why", ODD, "--json", *HOUR)["answers"][0]["path"] == ODD


def test_a_file_that_is_there_twice_counts_once(tmp_path):
    clean = report(write_all(tmp_path / "a"))
    write_all(tmp_path / "a", name="{}.log.gz")
    (tmp_path / "a/current").symlink_to(tmp_path / "a")
    assert report(tmp_path / "a") == clean


def test_a_shunt_is_followed_across_rotated_files(tmp_path):
    requested, installed, ended = bypass(3500, 3700, 1000)
    write_log(tmp_path / "2026-03-13/spillway.00:00:00-01:00:00.log.gz", [requested, installed])
    write_log(tmp_path / "current/spillway.log", [ended], as_json)
    second = ("--since", "2026-03-13T01:00Z", "--until", "2026-03-13T02:00Z")
    assert [report(tmp_path)["bytes"], report(tmp_path, *second)["bytes"]] == [500, 500]


def gaps(folder, *span):
    found = report(folder, *span)["gaps"]
    return [(gap["since"] - DAY, gap["until"] - DAY, gap["missing_rows"]) for gap in found]


def test_a_time_in_which_zeek_did_not_run_is_a_gap_and_a_quiet_one_is_not(tmp_path):
    write_log(
        tmp_path / "spillway_status.log", [status(60, 900), status(1000, 1000), status(1000, 3000)]
    )
    assert gaps(tmp_path) == [(0, 60, None), (900, 1000, None), (3000, 3600, None)]
    assert "have no data from" in run_on(tmp_path, "why", "/x", *HOUR)
    assert "have no data from" in run_on(tmp_path, "report", *HOUR)


def test_a_lost_file_is_a_gap(tmp_path):
    minutes = [status(0, 60, 2), status(60, 120), status(120, 180, 3), status(180, 3600, 1)]
    write_log(tmp_path / "spillway_status.log", minutes)
    write_log(tmp_path / "spillway.log", [step(200, "declined")])
    assert gaps(tmp_path) == [(0, 180, 5)]


def test_a_running_zeek_leaves_no_gap_at_the_end(tmp_path):
    now = time.time() - DAY
    write_log(tmp_path / "spillway_status.log", [status(now - 7200, now - 30)])
    assert gaps(tmp_path, "--since", "1h") == []


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("spillway.1.log", b"1\t2\n", "line 1: it is not JSON, and no #fields line"),
        (
            "spillway.1.log",
            b'{"ts": 1773360001}\n{"ts"\n',
            "skipped: 2; the first is line 1: it has no column",
        ),
        ("spillway.1.log", b'{"ts": "NaN"}\n{"ts": [1]}\n', "skipped: 2"),
        ("spillway.1.log", as_tsv(ROWS["spillway"]).encode() + b"1\t2\n", "it has 2 columns"),
        ("spillway.1.log.gz", gzip.compress(as_tsv(ROWS["spillway"]).encode())[:-20], "to its end"),
        ("spillway.1.log.gz", b"plain\n", "Not a gzipped file"),
        ("spillway.1.log.zst", b"", "only plain and gzipped"),
    ],
    ids=range(7),
)
def test_damage_is_named_and_the_rest_is_read(tmp_path, name, data, message):
    (write_all(tmp_path) / name).write_bytes(data)
    found = report(tmp_path)
    assert found["bytes"] == 5000
    assert [note for note in found["notes"] if name in note and message in note], found["notes"]


def test_the_line_that_zeek_is_writing_is_no_damage(tmp_path):
    clean = report(write_all(tmp_path, as_json))
    with (tmp_path / "spillway.log").open("a") as log:
        log.write('{"ts": 177336')
    assert report(tmp_path) == clean


def test_a_folder_without_logs_is_an_error(tmp_path):
    assert f"no log of Spillway in {tmp_path}" in run_on(tmp_path, "report", status=1)


def test_too_many_rows_are_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr("spillway.explain.records.MAX_ROWS", 3)
    assert "give a shorter one" in run_on(write_all(tmp_path), "report", *HOUR, status=1)
