"""`Mirror`: keeps a standby's store equal to the live records in etcd.

So a takeover starts from the local store as a restart does, and each controller's store is a
backup of etcd. The store is never set back to an older position.
"""

import asyncio
import time
from collections.abc import Collection, Iterable, Iterator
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
_NAMED = 3


async def read_position(store: SqliteStore) -> LocalPosition | None:
    text = await store.note(POSITION_NOTE)
    return LocalPosition.model_validate_json(text) if text else None


async def leave_etcd(store: SqliteStore) -> None:
    """Record that a store which has followed etcd is about to be changed without it."""
    if (local := await read_position(store)) and not local.alone:
        alone = LocalPosition(position=local.position, led=True, alone=True)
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
        return cls(store, etcd, await read_position(store) or LocalPosition(led=used, alone=True))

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
        records, ended = await asyncio.to_thread(lambda: (_decode(changed), _decode(gone)))
        own = self.local.position
        if self.local.alone or (own and own.site != position.site):
            _check_nothing_is_lost(ended)
        local = LocalPosition(position=position)
        note = Note(POSITION_NOTE, local.model_dump_json())
        await self._store.copy_in([*records, *await self._ends_of(ended), note])
        self.local, self._revision = local, revision
        values |= changed
        for key in gone:
            del values[key]
        return None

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


def _decode(values: dict[str, bytes]) -> list[Record]:
    records = [keys.decode(key, value) for key, value in values.items()]
    # The store lists holds in the order in which it got them.
    return sorted(records, key=lambda r: r.hold.since if isinstance(r, HoldState) and r.hold else 0)


def _end_of(record: ShuntRecord) -> float:
    assert record.shunt is not None
    return record.shunt.requested_at + (record.shunt.lifetime or float("inf"))


def _protections(records: Collection[Record]) -> Iterator[str]:
    now = time.time()
    for each in records:
        if isinstance(each, HoldState) and each.hold and each.hold.until > now:
            yield f"hold {each.id}"
        elif isinstance(each, ShuntRecord) and each.shunt and _end_of(each) > now:
            yield from [f"block {each.key}"] * (each.shunt.action is Action.BLOCK)


def _check_nothing_is_lost(records: Collection[Record]) -> None:
    """Refuse to drop blocks and holds that were made without this etcd."""
    if lost := sorted(_protections(records)):
        more = f" and {len(lost) - _NAMED} more" if lost[_NAMED:] else ""
        raise ValueError(
            f"its store has {', '.join(lost[:_NAMED])}{more}, which etcd lacks; make them again "
            "at the leader with the same ids, or move this store aside"
        )
