"""`Mirror`: keeps a standby's store equal to the live records in etcd.

So a takeover starts from the local store as a restart does, and each controller's store is a
backup of etcd. The store is never set back to an older position. It keeps the blocks and holds
that were made without etcd, which reach etcd when its controller next leads.
"""

import asyncio
import time
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Self

from spillway.api.messages import Action
from spillway.model.reasons import EndCode, Ending
from spillway.model.shunt import ShuntRecord
from spillway.storage.etcd import keys
from spillway.storage.etcd.gateway import LONG_TIMEOUT, Gateway, Listing
from spillway.storage.etcd.keys import POSITION_NOTE, LocalPosition, Position
from spillway.storage.rows import HoldState, Note, Record
from spillway.storage.sqlite import SqliteStore

_ELSEWHERE = Ending(EndCode.ELSEWHERE, "ended while another controller led")


async def read_position(store: SqliteStore) -> LocalPosition | None:
    text = await store.note(POSITION_NOTE)
    return LocalPosition.model_validate_json(text) if text else None


async def leave_etcd(store: SqliteStore) -> None:
    """Record that a store which has followed etcd is about to be changed without it."""
    if (local := await read_position(store)) and local.alone_since is None:
        alone = local.model_copy(update={"led": True, "alone_since": time.time()})
        store.save_note(POSITION_NOTE, alone.model_dump_json())


class Mirror:
    def __init__(self, store: SqliteStore, etcd: Gateway, local: LocalPosition) -> None:
        self.local = local
        # The store's live records as etcd would have them, by key. They are read when first needed.
        self._values: dict[str, bytes] | None = None
        self._store, self._etcd = store, etcd
        # The revision of the last copy.
        self._revision = 0

    @classmethod
    async def open(cls, store: SqliteStore, etcd: Gateway, domains: Iterable[str]) -> Self:
        used = any([(await store.domain(name)).sensors for name in domains])
        return cls(store, etcd, await read_position(store) or LocalPosition(led=used))

    async def values(self) -> dict[str, bytes]:
        if self._values is None:
            records = await self._store.live_records()
            encoded = await asyncio.to_thread(list, map(keys.encode, records))
            self._values = {key: value for key, value in encoded if value is not None}
        return self._values

    def is_behind(self, position: Position | None) -> bool:
        own = self.local.position
        if position is None or own is None or own.site != position.site:
            return position is not None
        return own.is_behind(position)

    def is_ahead(self, position: Position | None) -> bool:
        own = self.local.position
        return own is not None and own != position and not self.is_behind(position)

    def follows(self, position: Position | None) -> bool:
        """Return whether etcd's records count. At one position, a leader's own store has more."""
        is_level = position is not None and position == self.local.position
        return self.is_behind(position) or (is_level and not self.local.led)

    def distrust_revisions(self) -> None:
        """Read every record next time, since a restore may have used the revisions again."""
        self._revision = 0

    async def update(self) -> None:
        """Copy what has changed, or raise `ValueError`, `StoreError` or `EtcdError`."""
        values = await self.values()
        listings = (
            Listing(keys.POSITION),
            Listing(keys.RECORDS, after=self._revision),
            Listing(keys.RECORDS, keys_only=True),
        )
        revision, (head, newer, present) = await self._etcd.read(*listings, timeout=LONG_TIMEOUT)
        position = Position.model_validate_json(head[keys.POSITION].value) if head else None
        if revision < self._revision:
            self.distrust_revisions()
            return await self.update()
        if position is None or not self.follows(position):
            return None
        if position.format > keys.FORMAT:
            raise ValueError("a later version of Spillway has written etcd's records; upgrade")
        changed = {key: e.value for key, e in newer.items() if values.get(key) != e.value}
        gone = {key: values[key] for key in values.keys() - present.keys()}
        records, missing = await asyncio.to_thread(lambda: (_decode(changed), _decode(gone)))
        kept = frozenset(key for key, each in missing.items() if self._is_own(key, each, position))
        ended = [record for key, record in missing.items() if key not in kept]
        local = LocalPosition(position=position, kept=kept)
        note = Note(POSITION_NOTE, local.model_dump_json())
        await self._store.copy_in([*records.values(), *await self._ends_of(ended), note])
        self.local, self._revision = local, revision
        values |= changed
        for key in gone.keys() - kept:
            del values[key]
        return None

    def _is_own(self, key: str, record: Record, position: Position) -> bool:
        """Return whether a record is a block or a hold that this etcd has never had."""
        local, made_at = self.local, _protects_since(record)
        if made_at is None:
            return False
        if local.position is None or local.position.site != position.site or key in local.kept:
            return True
        return local.alone_since is not None and made_at >= local.alone_since

    async def _ends_of(self, records: Collection[Record]) -> list[Record]:
        ends: list[Record] = [HoldState(r.id, None) for r in records if isinstance(r, HoldState)]
        shunts = {each.key: each for each in records if isinstance(each, ShuntRecord)}
        if self.local.led:
            # These may have counts of this controller's own.
            own = await self._store.active_shunts()
            shunts |= {each.key: each for each in own if each.key in shunts}
        for each in shunts.values():
            each.counters.complete = False
            ends.append(replace(each, ended_at=min(time.time(), _end_of(each)), ending=_ELSEWHERE))
        return ends


def _decode(values: dict[str, bytes]) -> dict[str, Record]:
    records = ((key, keys.decode(key, value)) for key, value in values.items())
    # The store lists holds in the order in which it got them.
    return dict(sorted(records, key=lambda pair: _protects_since(pair[1]) or 0))


def _end_of(record: ShuntRecord) -> float:
    assert record.shunt is not None
    return record.shunt.requested_at + (record.shunt.lifetime or float("inf"))


def _protects_since(record: Record) -> float | None:
    """Return when a block or a hold was made, or None unless the record is one that still lasts."""
    if isinstance(record, HoldState) and record.hold and record.hold.until > time.time():
        return record.hold.since
    if isinstance(record, ShuntRecord) and record.shunt and _end_of(record) > time.time():
        return record.shunt.requested_at if record.shunt.action is Action.BLOCK else None
    return None
