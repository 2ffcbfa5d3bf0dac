"""The room that is set aside for a full disk."""

import sqlite3
from contextlib import closing

from spillway.model.hold import Hold
from spillway.model.shunt import Key
from spillway.storage import spare
from spillway.storage.database import Store
from spillway.storage.journal import Journal
from spillway.storage.spare import End, Spare


def end(name, reason="revoked"):
    return End(key=Key("zeek", name), at=1.0, actor=None, reason=reason)


def test_notes_come_back_in_order_and_the_file_never_grows(tmp_path, monkeypatch):
    monkeypatch.setattr(spare, "SIZE", 400)
    room = Spare(tmp_path / "s.db")
    assert room.open() == []
    notes = [end(str(n), "two\nlines\0") for n in range(10)]
    kept = [note for note in notes if room.keep(note)]
    assert 2 < len(kept) < 10
    assert Spare(tmp_path / "s.db").open() == kept
    assert (tmp_path / "s.db.spare").stat().st_size == 400
    room.clear()
    assert Spare(tmp_path / "s.db").open() == []


def test_a_line_that_a_crash_cut_short_costs_no_other(tmp_path):
    room, path = Spare(tmp_path / "s.db"), tmp_path / "s.db.spare"
    room.open()
    room.keep(end("a"))
    room.keep(end("b"))
    path.write_bytes(path.read_bytes().rstrip(b"\0")[:-5])
    room = Spare(tmp_path / "s.db")
    assert room.open() == [end("a")]
    room.keep(end("c"))
    assert Spare(tmp_path / "s.db").open() == [end("a"), end("c")]


def test_a_hold_that_was_released_after_the_store_came_back_stays_released(tmp_path):
    path = tmp_path / "s.db"
    holds = [Hold(name, "all", "", "admin", 0.0, 2e9, None) for name in ("released", "standing")]
    with closing(Store(path)) as store, closing(sqlite3.connect(path)) as rival:
        journal = Journal(store)
        rival.execute("BEGIN IMMEDIATE")
        for hold in holds:
            journal.hold(hold)
        rival.rollback()
        journal.release(holds[0], "admin")
    with closing(Store(path)) as store:
        assert Journal(store).holds() == store.holds() == holds[1:]


def test_ends_leave_room_for_a_hold(tmp_path, monkeypatch):
    monkeypatch.setattr(spare, "SIZE", 4000)
    room = Spare(tmp_path / "s.db")
    room.open()
    assert not all(room.keep(end(str(n))) for n in range(100))
    assert room.keep(spare.HoldState(id="h", hold=Hold("h", "all", "", "admin", 0.0, 2e9, None)))
