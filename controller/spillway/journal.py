"""What the controller writes to the store, and what it does when it cannot."""

import logging
import time
from collections.abc import Iterable

from spillway.api.messages import Code, Refusal
from spillway.api.values import printable
from spillway.core.shunts import Key
from spillway.store import Audit, ClusterRecord, DomainRecord, Record, Store, StoreError

log = logging.getLogger(__name__)

MAX_UNSAVED = 100_000


class Journal:
    """A grant that cannot be stored is refused. An end always goes ahead, and is stored later."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._unsaved: dict[Key, tuple[Record, Audit | None]] = {}
        self._unsaved_domains: dict[tuple[type, str], DomainRecord | ClusterRecord] = {}
        self._grown: set[str] = set()

    def live(self) -> list[Record]:
        return self._store.live()

    def ended(self, key: Key) -> Record | None:
        if key in self._unsaved:
            return self._unsaved[key][0]
        try:
            record = self._store.find(key)
        except StoreError as error:
            raise _unavailable(error) from None
        return record if record and record.ended_at is not None else None

    def grant(self, record: Record, actor: str, event: str, detail: str) -> None:
        try:
            self._store.save([(record, Audit(time.time(), actor, event, detail))])
        except StoreError as error:
            raise _unavailable(error) from None
        log.info("%s %s: %s", event, record.key, printable(detail))

    def end(self, record: Record, actor: str | None) -> None:
        audit = None
        if record.shunt is not None:
            audit = Audit(time.time(), actor, "ended", record.end_reason)
            log.info("ended %s: %s", record.key, printable(record.end_reason))
        self._grown.add(record.key.client)
        self._save_or_keep(record, audit)

    def amend(self, record: Record) -> bool:
        """Add the last bytes to a shunt that has ended, and say if its end is now stored."""
        if record.warning:
            log.warning("ended %s: %s", record.key, record.warning)
        self._save_or_keep(record, self._unsaved.get(record.key, (record, None))[1])
        return record.key not in self._unsaved

    def checkpoint(self, records: Iterable[Record]) -> None:
        try:
            self._store.save((record, None) for record in records)
        except StoreError as error:
            log.error("cannot store byte counts: %s", error)

    def domain(self, name: str) -> DomainRecord | None:
        return self._store.find_domain(name)

    def cluster(self, name: str) -> ClusterRecord | None:
        return self._store.find_cluster(name)

    def order(
        self, record: DomainRecord | ClusterRecord, actor: str, event: str, what: str
    ) -> None:
        """An operator's word on sensors or firewalls. Like a grant, it is refused unless stored."""
        detail = f"{what} of domain {record.name}"
        try:
            self._store.save_domain(record, Audit(time.time(), actor, event, detail))
        except StoreError as error:
            raise _unavailable(error) from None
        self._unsaved_domains.pop((type(record), record.name), None)
        log.info("%s %s %s", actor, event, detail)

    def note_domain(self, record: DomainRecord | ClusterRecord) -> None:
        """Like an end, a move goes ahead whatever the store does."""
        try:
            self._store.save_domain(record, None)
            self._unsaved_domains.pop((type(record), record.name), None)
        except StoreError as error:
            log.error("the assignment of %s is not stored yet: %s", record.name, error)
            self._unsaved_domains[type(record), record.name] = record

    def tidy(self) -> None:
        """Store what could not be stored before, and keep the store within its limits."""
        try:
            self._store.save(self._unsaved.values())
            self._unsaved.clear()
            for record in list(self._unsaved_domains.values()):
                self.note_domain(record)
            while self._grown:
                self._store.prune(self._grown.pop())
        except StoreError as error:
            log.error("cannot tidy the store: %s", error)

    def _save_or_keep(self, record: Record, audit: Audit | None) -> None:
        try:
            self._store.save([(record, audit)])
            self._unsaved.pop(record.key, None)
        except StoreError as error:
            log.error(
                "the end of %s is not stored yet; a restart would undo it: %s", record.key, error
            )
            # Real shunts are bounded by the table, since none is granted meanwhile.
            if record.shunt is not None or len(self._unsaved) < MAX_UNSAVED:
                self._unsaved[record.key] = record, audit


def _unavailable(error: StoreError) -> Refusal:
    log.error("%s", error)
    return Refusal(Code.UNAVAILABLE, f"the controller's store failed: {error.__cause__}")
