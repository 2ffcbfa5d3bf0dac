"""Following a server's log across rotation, truncation and faults."""

import errno
import os
from types import SimpleNamespace

import pytest

from spillway_bridge.dtn import tail
from spillway_bridge.dtn.tail import Gap, LogUnreadable, Tail
from support.log_follower import drain


@pytest.fixture
def followed(tmp_path):
    path = tmp_path / "log"
    path.write_bytes(b"old\nhalf of an old")
    follower = Tail(path)
    with path.open("ab", buffering=0) as file:
        file.write(b" line\nnew\n")
        assert drain(follower) == [b"new"]
        yield path, file, follower
    follower.close()


def test_a_rotated_file_is_followed_while_a_session_uses_it(followed):
    path, old, follower = followed
    path.rename(path.with_suffix(".1"))
    old.write(b"between\n")
    assert drain(follower) == [b"between"]
    path.write_bytes(b"first\n")
    assert drain(follower, 100, {1}) == [b"first"]
    old.write(b"still\n")
    assert drain(follower, 200) == [b"still"]
    old.write(b"no more\n")
    assert drain(follower, 300) == []


@pytest.mark.parametrize("since", [b"a", b"longer than the file had been"])
def test_truncation_is_a_gap(followed, since):
    _, file, follower = followed
    file.truncate(0)
    file.write(since + b"\n")
    assert drain(follower) == [Gap.TRUNCATED, since]


def test_too_many_rotations_are_a_gap(followed):
    path, _, follower = followed
    found = []
    for number in range(tail.MAX_FILES):
        path.rename(path.with_suffix(f".{number}"))
        path.touch()
        found += drain(follower)
    assert found == [Gap.DROPPED]


def test_a_full_disk_is_not_taken_for_a_quiet_server(followed, monkeypatch):
    path, _, follower = followed
    monkeypatch.setattr(os, "fstatvfs", lambda _: SimpleNamespace(f_blocks=9, f_bavail=0))
    for attempt in (lambda: drain(follower), lambda: Tail(path)):
        with pytest.raises(LogUnreadable, match="is full"):
            attempt()


def test_a_read_error_at_the_start_is_an_outage(followed, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "pread", fail)
    with pytest.raises(LogUnreadable, match="Input/output error"):
        Tail(followed[0])


def test_a_log_that_cannot_be_read_is_named(tmp_path):
    with pytest.raises(LogUnreadable, match=r"missing: No such file.*the server's -l file"):
        Tail(tmp_path / "missing")
