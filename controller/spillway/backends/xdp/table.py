"""The entries that every filter of a domain should have, and the shunts that claim them."""

from collections import Counter
from collections.abc import KeysView, Sequence
from dataclasses import dataclass
from time import monotonic

from spillway.api.messages import Code, Refusal
from spillway.api.sensor import MAX_ENTRIES, Counts
from spillway.model.shunt import ByteCounters, Key


@dataclass(eq=False, slots=True)
class Claim:
    """One shunt's need of an entry. Shunts with the same match share one."""

    key: Key
    entry: str
    deadline: float
    counters: ByteCounters
    # Which of the entry's two addresses is the local one.
    local: int

    def observe(self, sensor: str, counts: Counts) -> None:
        """Add what one sensor's filter has dropped since its last reading."""
        counters, slots = self.counters, _slots(sensor)
        if any(count < counters.readings.get(s, 0) for s, count in zip(slots, counts, strict=True)):
            self.lose(sensor)
        new = [count - counters.readings.get(s, 0) for s, count in zip(slots, counts, strict=True)]
        self.start_from(sensor, counts)
        if any(new):
            counters.bytes_out += new[self.local]
            counters.bytes_in += new[1 - self.local]
            counters.active_at = monotonic()

    def lose(self, sensor: str) -> None:
        """Note that a sensor's filter lacks the entry. If it had it, its last bytes are lost."""
        if _slots(sensor)[0] in self.counters.readings:
            # Traffic may have flowed unseen, so this is no evidence of idleness either.
            self.counters.complete, self.counters.active_at = False, monotonic()
            self.start_from(sensor, (0, 0))

    def start_from(self, sensor: str, counts: Counts) -> None:
        self.counters.readings.update(zip(_slots(sensor), counts, strict=True))


def _slots(sensor: str) -> tuple[int, int]:
    """Return the keys of a sensor's two readings in `ByteCounters`, which the store keeps."""
    number = 2 * int.from_bytes(sensor.encode())
    return number, number + 1


class Table:
    def __init__(self) -> None:
        self.claims: dict[Key, Claim] = {}
        self._by_entry: dict[str, list[Claim]] = {}
        self._usage = Counter[str]()

    def entries(self) -> KeysView[str]:
        return self._by_entry.keys()

    def claims_on(self, entry: str) -> Sequence[Claim]:
        return self._by_entry.get(entry, ())

    def deadline_of(self, entry: str) -> float | None:
        """Return None for an entry that no shunt needs."""
        return max((claim.deadline for claim in self.claims_on(entry)), default=None)

    def check_room(self, client: str, share: float) -> None:
        if len(self.claims) >= MAX_ENTRIES:
            raise Refusal(Code.TABLE_FULL, f"the sensors' filters are full: {MAX_ENTRIES} entries")
        if self._usage[client] >= (allowed := int(MAX_ENTRIES * share)):
            raise Refusal(Code.TABLE_FULL, f"this client's share, {allowed} entries, is used up")

    def add(self, claim: Claim) -> None:
        self.claims[claim.key] = claim
        self._by_entry.setdefault(claim.entry, []).append(claim)
        self._usage[claim.key.client] += 1

    def release(self, key: Key) -> Claim:
        claim = self.claims.pop(key)
        self._by_entry[claim.entry].remove(claim)
        if not self._by_entry[claim.entry]:
            del self._by_entry[claim.entry]
        self._usage[key.client] -= 1
        return claim
