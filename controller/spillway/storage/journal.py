"""What the controller writes to the store, and what it does when it cannot."""

import asyncio
import logging
import time
from collections.abc import Collection, Iterable
from dataclasses import replace

from spillway.api.messages import Code, Refusal
from spillway.api.values import format_duration
from spillway.interfaces.store import EVERY_DOMAIN, Audit, ClusterRecord, SensorRecord, StoreError
from spillway.model.hold import Hold
from spillway.model.shunt import Key, ShuntRecord
from spillway.storage.audit import announce, announce_shunt
from spillway.storage.database import Store
from spillway.storage.refusals import Refusals
from spillway.storage.spare import End, HoldState
from spillway.util import clock

log = logging.getLogger(__name__)

MAX_UNSAVED = 100_000
# Of one hold. The log has them all.
_MAX_UNSAVED_AUDITS = 16
_SPARE_REASON = 200


class Journal:
    """A grant that cannot be stored is refused. An end always goes ahead, and is stored later."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.refusals = Refusals(store)
        self._unsaved: dict[Key, tuple[ShuntRecord, Audit | None]] = {}
        self._unsaved_domains: dict[tuple[type, str], SensorRecord | ClusterRecord] = {}
        # None for a hold that has expired.
        self._unsaved_holds: dict[str, tuple[Hold | None, list[Audit]]] = {}
        # The last word that the spare file has of each hold.
        self._spare_holds: dict[str, Hold | None] = {}
        self._clock_at_start = time.time() - time.monotonic()
        if notes := store.spare.open():
            self._take_up(notes)
            self.tidy()

    def live(self) -> list[ShuntRecord]:
        return [record for record in self._store.live() if record.key not in self._unsaved]

    def ended(self, key: Key) -> ShuntRecord | None:
        if key in self._unsaved:
            return self._unsaved[key][0]
        try:
            record = self._store.find(key)
        except StoreError as error:
            raise _unavailable(error) from None
        return record if record and record.ended_at is not None else None

    def grant(self, record: ShuntRecord, actor: str, event: str, detail: str) -> None:
        self._grant([(record, Audit(time.time(), actor, event, detail))])

    def install(self, records: Iterable[ShuntRecord]) -> None:
        """Grant all of these to their clients, or none."""
        grants = []
        for record in records:
            assert record.shunt is not None
            what = f"{record.shunt.action} {record.shunt.request.match}"
            grants.append((record, Audit(time.time(), record.key.client, "installed", what)))
        self._grant(grants)

    def _grant(self, grants: Collection[tuple[ShuntRecord, Audit]]) -> None:
        try:
            self._store.save(grants)
        except StoreError as error:
            raise _unavailable(error) from None
        for record, audit in grants:
            announce_shunt(audit, record)

    def end(self, record: ShuntRecord, actor: str | None) -> None:
        audit = None
        if record.shunt is not None:
            audit = Audit(time.time(), actor, "ended", record.end_reason)
            announce_shunt(audit, record)
        self._save_or_keep([(record, audit)])

    def begin_ends(self, records: Iterable[ShuntRecord], actor: str | None) -> None:
        """Their last bytes are not read yet, and the log waits for those."""
        now = time.time()
        unread = (replace(each, meter=replace(each.meter, complete=False)) for each in records)
        self._save_or_keep([(r, Audit(now, actor, "ended", r.end_reason)) for r in unread])

    def finish_ends(self, records: Collection[ShuntRecord], actor: str | None) -> bool:
        """Add their last bytes, and say if the ends are now stored."""
        for record in records:
            announce_shunt(Audit(time.time(), actor, "ended", record.end_reason), record)
            if record.warning:
                log.warning("ended %s: %s", record.key, record.warning)
        return self._save_or_keep([(r, self._unsaved.get(r.key, (r, None))[1]) for r in records])

    async def sync(self) -> bool:
        """Wait until what is stored is on the disk, and say if it is. Other work goes on."""
        try:
            await asyncio.to_thread(self._store.sync)
        except StoreError as error:
            log.error("%s", error)
            return False
        return True

    def checkpoint(self, records: Iterable[ShuntRecord]) -> None:
        try:
            self._store.save((record, None) for record in records)
        except StoreError as error:
            log.error("cannot store byte counts: %s", error)

    def holds(self) -> list[Hold]:
        stored = [hold for hold in self._store.holds() if hold.id not in self._unsaved_holds]
        return stored + [hold for hold, _ in self._unsaved_holds.values() if hold]

    def hold(self, hold: Hold) -> None:
        """Like an end, it goes ahead whatever the store does."""
        left = format_duration(hold.until - time.time())
        why = f": {hold.reason}" if hold.reason else ""
        audit = _hold_audit(hold, hold.actor, "held", f" for {left}{why}")
        _announce_hold(audit, hold)
        hold = replace(hold, until_uptime=clock.uptime(hold.until - time.time()))
        self._save_hold_or_keep(hold.id, hold, [audit])

    def expire(self, hold: Hold) -> None:
        audit = _hold_audit(hold, None, "expired")
        _announce_hold(audit, hold)
        self._save_hold_or_keep(hold.id, None, [audit])

    def release(self, hold: Hold, actor: str) -> None:
        """Like a grant, it is refused unless stored."""
        audit = _hold_audit(hold, actor, "released")
        _, earlier = self._unsaved_holds.get(hold.id, (None, []))
        try:
            self._store.save_hold(hold.id, None, [*earlier, audit])
        except StoreError as error:
            raise _unavailable(error) from None
        self._unsaved_holds.pop(hold.id, None)
        self._keep_hold(hold.id, None, stored=True)
        _announce_hold(audit, hold)

    def has_stored(self, hold: Hold) -> bool:
        return hold.id not in self._unsaved_holds

    def note(
        self, actor: str | None, event: str, detail: str, domains: Iterable[str] = EVERY_DOMAIN
    ) -> None:
        """Something for the audit trail that changes nothing else in the store."""
        audit = Audit(time.time(), actor, event, detail, tuple(domains))
        announce(audit, f"{event} {detail}")
        try:
            self._store.save_audits([audit])
        except StoreError as error:
            log.error("that is in the log only: %s", error)

    def domain(self, name: str) -> SensorRecord | None:
        unsaved = self._unsaved_domains.get((SensorRecord, name))
        return unsaved if isinstance(unsaved, SensorRecord) else self._store.find_domain(name)

    def cluster(self, name: str) -> ClusterRecord | None:
        unsaved = self._unsaved_domains.get((ClusterRecord, name))
        return unsaved if isinstance(unsaved, ClusterRecord) else self._store.find_cluster(name)

    @property
    def unsaved(self) -> int:
        """How many changes the store still lacks."""
        return len(self._unsaved) + len(self._unsaved_domains) + len(self._unsaved_holds)

    @property
    def problem(self) -> str | None:
        """Why the store cannot be relied on, if it cannot."""
        waiting = f"{self.unsaved} changes are waiting for it" if self.unsaved else None
        return "; ".join(filter(None, (self._store.problem, waiting))) or None

    def check(self) -> None:
        """Try a write, so that a failure shows while no request comes, and a recovery too."""
        before = self._store.problem
        self.refusals.summarise()
        try:
            self.refusals.save()
            self._store.probe()
        except StoreError as error:
            if before is None:
                log.error("the store cannot be written: %s", error)
            return
        if before is not None:
            log.info("the store can be written again")
        if self.unsaved:
            self.tidy()

    def order(
        self, record: SensorRecord | ClusterRecord, actor: str, event: str, what: str
    ) -> None:
        """An operator's word on sensors or firewalls. Like a grant, it is refused unless stored."""
        detail = f"{what} of domain {record.name}"
        audit = Audit(time.time(), actor, event, detail, (record.name,))
        try:
            self._store.save_domain(record, audit)
        except StoreError as error:
            raise _unavailable(error) from None
        self._unsaved_domains.pop((type(record), record.name), None)
        announce(audit, f"{event} {detail}", domain=record.name)

    def note_domain(self, record: SensorRecord | ClusterRecord) -> None:
        """Like an end, a move goes ahead whatever the store does."""
        try:
            self._store.save_domain(record, None)
            self._unsaved_domains.pop((type(record), record.name), None)
        except StoreError as error:
            log.error("the assignment of %s is not stored yet: %s", record.name, error)
            self._unsaved_domains[type(record), record.name] = record

    def tidy(self) -> None:
        """Store what could not be stored before."""
        try:
            self._store.save(self._unsaved.values())
            self._unsaved.clear()
            for record in list(self._unsaved_domains.values()):
                self.note_domain(record)
            for hold_id, (hold, _) in list(self._unsaved_holds.items()):
                self._save_hold_or_keep(hold_id, hold, [])
            if not self._unsaved_holds:
                self._store.spare.clear()
                self._spare_holds.clear()
            self.refusals.summarise()
            self.refusals.save()
        except StoreError as error:
            log.error("cannot tidy the store: %s", error)

    async def forget(self, retention: float) -> None:
        """Delete what ended longer ago than this or is beyond a quota, a little at a time."""
        # A clock that jumps ahead must not wipe the trail.
        now = min(time.time(), self._clock_at_start + time.monotonic())
        try:
            for _ in self._store.prune():
                await asyncio.sleep(0)
            more = True
            while more:
                more = self._store.forget(now - retention)
                await asyncio.sleep(0)
        except StoreError as error:
            log.error("cannot delete old history: %s", error)

    def _save_hold_or_keep(self, hold_id: str, hold: Hold | None, audits: list[Audit]) -> None:
        audits = self._unsaved_holds.pop(hold_id, (None, []))[1] + audits
        try:
            self._store.save_hold(hold_id, hold, audits)
            self._keep_hold(hold_id, hold, stored=True)
        except StoreError as error:
            kept = self._keep_hold(hold_id, hold, stored=False)
            log.error("hold %s is not stored yet%s: %s", hold_id, _risk(kept), error)
            if hold is not None or len(self._unsaved_holds) < MAX_UNSAVED:
                self._unsaved_holds[hold_id] = hold, audits[-_MAX_UNSAVED_AUDITS:]

    def _save_or_keep(self, ends: list[tuple[ShuntRecord, Audit | None]]) -> bool:
        try:
            self._store.save(ends)
        except StoreError as error:
            if new := [(r, audit) for r, audit in ends if r.key not in self._unsaved]:
                kept = [r.shunt is not None and self._keep_end(r, audit) for r, audit in new]
                which = f"{new[0][0].key}" + (f" and {len(new) - 1} more" if new[1:] else "")
                log.error("the end of %s is not stored yet%s: %s", which, _risk(all(kept)), error)
            for record, audit in ends:
                # Real shunts are bounded by the table, since none is granted meanwhile.
                if record.shunt is not None or len(self._unsaved) < MAX_UNSAVED:
                    self._unsaved[record.key] = record, audit
            return False
        for record, _ in ends:
            self._unsaved.pop(record.key, None)
        return True

    def _keep_end(self, record: ShuntRecord, audit: Audit | None) -> bool:
        if audit is None:
            # The store has the end, and lacks only the last bytes.
            return True
        reason = record.end_reason[:_SPARE_REASON]
        end = End(key=record.key, at=audit.at, actor=audit.actor, reason=reason)
        return self._store.spare.keep(end)

    def _keep_hold(self, hold_id: str, hold: Hold | None, *, stored: bool) -> bool:
        """The spare file overrules the store, so it must follow a hold that it has once named."""
        known = hold_id in self._spare_holds
        if (known and self._spare_holds[hold_id] is hold) or (stored and not known):
            return True
        if kept := self._store.spare.keep(HoldState(id=hold_id, hold=hold)):
            self._spare_holds[hold_id] = hold
        return kept

    def _take_up(self, notes: Iterable[End | HoldState]) -> None:
        """What the last run could not store."""
        for note in notes:
            if isinstance(note, HoldState):
                self._spare_holds[note.id] = note.hold
                self._unsaved_holds[note.id] = note.hold, []
            elif (record := self._store.find(note.key)) and record.ended_at is None:
                meter = replace(record.meter, complete=False)
                record = replace(record, meter=meter, ended_at=note.at, end_reason=note.reason)
                self._unsaved[note.key] = record, Audit(note.at, note.actor, "ended", note.reason)


def _risk(kept: bool) -> str:
    return "" if kept else "; a restart would undo it"


def _hold_audit(hold: Hold, actor: str | None, event: str, more: str = "") -> Audit:
    domains = EVERY_DOMAIN if hold.domains is None else hold.domains
    return Audit(time.time(), actor, event, f"{hold.target} (hold {hold.id}){more}", domains)


def _announce_hold(audit: Audit, hold: Hold) -> None:
    fields = {"hold": hold.id, "target": hold.target, "until": hold.until, "reason": hold.reason}
    announce(audit, f"{audit.event} {audit.detail}", **fields)


def _unavailable(error: StoreError) -> Refusal:
    log.error("%s", error)
    return Refusal(Code.UNAVAILABLE, f"the controller's store failed: {error.__cause__}")
