"""The spare file, which keeps ends and holds across a restart while the store fails."""

from spillway.model.hold import Hold
from spillway.model.shunt import Key
from spillway.storage import spare
from spillway.storage.spare import End, SpareFile


def end(name, reason="revoked"):
    return End(key=Key("zeek", name), at=1.0, actor=None, reason=reason)


def test_notes_come_back_in_order_and_the_file_never_grows(tmp_path, monkeypatch):
    monkeypatch.setattr(spare, "SIZE", 400)
    room = SpareFile(tmp_path / "s.db")
    assert room.open() == []
    notes = [end(str(n), "two\nlines\0") for n in range(10)]
    kept = [note for note in notes if room.add(note)]
    assert 2 < len(kept) < 10
    assert SpareFile(tmp_path / "s.db").open() == kept
    assert (tmp_path / "s.db.spare").stat().st_size == 400
    room.clear()
    assert SpareFile(tmp_path / "s.db").open() == []


def test_a_line_that_a_crash_cut_short_costs_no_other(tmp_path):
    room, path = SpareFile(tmp_path / "s.db"), tmp_path / "s.db.spare"
    room.open()
    room.add(end("a"))
    room.add(end("b"))
    path.write_bytes(path.read_bytes().rstrip(b"\0")[:-5])
    room = SpareFile(tmp_path / "s.db")
    assert room.open() == [end("a")]
    room.add(end("c"))
    assert SpareFile(tmp_path / "s.db").open() == [end("a"), end("c")]


def test_ends_leave_room_for_a_hold(tmp_path, monkeypatch):
    monkeypatch.setattr(spare, "SIZE", 4000)
    room = SpareFile(tmp_path / "s.db")
    room.open()
    assert not all(room.add(end(str(n))) for n in range(100))
    assert room.add(spare.HoldState(id="h", hold=Hold("h", "all", "", "admin", 0.0, 2e9, None)))
