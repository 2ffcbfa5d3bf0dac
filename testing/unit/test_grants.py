"""Shunts that are confirmed together are stored together, and each still has its own fate."""

import asyncio
from contextlib import closing

import pytest

from spillway.api.messages import Code, Refusal
from spillway.model.shunt import ByteCounters, Key, Shunt, ShuntRecord
from spillway.shunts.grants import Grants
from spillway.storage.database import Store
from spillway.storage.journal import Journal
from support import sites


class Confirmed:
    def __init__(self, name):
        key = Key("zeek", name)
        self.record = ShuntRecord(
            key, Shunt(key, sites.block(), "campus", None, 1.0, 60, None), ByteCounters()
        )


def check(live):
    if live.record.key.id == "held":
        raise Refusal(Code.HELD, "a hold came meanwhile")


@pytest.fixture
def store(tmp_path):
    with closing(Store(tmp_path / "spillway.db")) as made:
        yield made


async def test_one_write_stores_all_but_the_refused_and_the_abandoned(store, monkeypatch):
    writes, begun, save = [], [], store.save
    grants = Grants(Journal(store), check, lambda live: begun.append(live.record.key.id))
    monkeypatch.setattr(store, "save", lambda rows: (writes.append(len(rows)), save(rows)))
    a, held, gone, b = (grants.grant(Confirmed(name)) for name in ("a", "held", "gone", "b"))
    gone.cancel()
    await asyncio.wait([a, held, b])
    assert (a.result(), b.result(), held.exception().code) == (None, None, Code.HELD)
    assert sorted(record.key.id for record in store.live()) == begun == ["a", "b"]
    assert writes == [2]


async def test_if_the_store_fails_all_are_refused_and_none_begins(store):
    begun = []
    grants = Grants(Journal(store), check, begun.append)
    store.close()
    both = [grants.grant(Confirmed(name)) for name in "ab"]
    await asyncio.wait(both)
    assert ([each.exception().code for each in both], begun) == ([Code.UNAVAILABLE] * 2, [])
