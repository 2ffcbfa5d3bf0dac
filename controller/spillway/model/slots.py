"""A cluster's slots, and which member serves each.

The slots follow from the config alone, so no move between sensors changes one.
"""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count

from spillway.api.values import IPAddress, IPNetwork
from spillway.model.assignment import address_shares
from spillway.model.topology import DomainConfig
from spillway.util.prefix_map import position


def slot_of(domain: DomainConfig, address: IPAddress) -> int | None:
    index = bisect_right(domain.slots, position(address), key=position) - 1
    return index if index >= 0 and address in domain.slots[index] else None


def cells(domain: DomainConfig, prefix: IPNetwork) -> list[IPNetwork]:
    """Return a local prefix, split where it spans several slots."""
    if domain.cluster is None:
        return [prefix]
    first, last = slot_of(domain, prefix.network_address), slot_of(domain, prefix.broadcast_address)
    return [prefix] if first == last or last is None else domain.slots[first : last + 1]


@dataclass(frozen=True)
class SlotAssignment:
    """Each slot belongs to a numbered shard, and each shard is served by one active member.

    So a standby takes over with one change, and slots move only when the number of shards changes.
    """

    # Each slot's shard, and each shard's member. Both are empty when no member is left.
    shards: tuple[int, ...] = ()
    members: Mapping[int, str] = field(default_factory=dict)

    def member_for(self, slot: int | None) -> str | None:
        """Return a slot's member. Traffic with no local address, for None, goes with slot 0."""
        return self.members[self.shards[slot or 0]] if self.shards else None

    def slots_of(self, member: str, domain: DomainConfig) -> list[IPNetwork]:
        return [
            prefix for slot, prefix in enumerate(domain.slots) if self.member_for(slot) == member
        ]

    def shares(self, domain: DomainConfig) -> dict[str, float]:
        shares = dict.fromkeys(self.members.values(), 0.0)
        for shard, share in zip(self.shards, address_shares(domain.slots), strict=False):
            shares[self.members[shard]] += share
        return shares


def assign_slots(
    before: SlotAssignment, usable: Sequence[str], wanted: int, domain: DomainConfig
) -> SlotAssignment:
    """Make `wanted` of the usable members active: those that already are, and then the first."""
    kept = [(shard, name) for shard, name in sorted(before.members.items()) if name in usable]
    members = dict(kept[:wanted])
    spare = [name for name in usable if name not in members.values()][: wanted - len(members)]
    vacant = sorted(before.members.keys() - members.keys())
    new = (shard for shard in count() if shard not in before.members)
    for name in spare:
        members[vacant.pop(0) if vacant else next(new)] = name
    if not members:
        return SlotAssignment()
    shards = list(before.shards) or [-1] * len(domain.slots)
    if members.keys() != before.members.keys() or not members.keys() >= set(shards):
        _even_out(shards, sorted(members), domain)
    return SlotAssignment(tuple(shards), members)


def _even_out(shards: list[int], present: list[int], domain: DomainConfig) -> None:
    """Share each family's slots evenly among the `present` shards, moving as few as possible."""
    for version in (4, 6):
        sizes = {n: p.num_addresses for n, p in enumerate(domain.slots) if p.version == version}
        loads = {
            shard: sum(size for n, size in sizes.items() if shards[n] == shard) for shard in present
        }
        for slot in sorted(sizes, key=sizes.__getitem__, reverse=True):
            if shards[slot] not in loads:
                shards[slot] = min(loads, key=loads.__getitem__)
                loads[shards[slot]] += sizes[slot]
        while True:
            lightest = min(loads, key=loads.__getitem__)
            # A move is worth it only if both shards end up below what the giver had.
            offers = [n for n in sizes if loads[lightest] + sizes[n] < loads[shards[n]]]
            if not offers:
                break
            # Busy hosts tend to be neighbours. Going by the lowest bits first scatters the moves.
            slot = max(offers, key=lambda n: (loads[shards[n]], sizes[n], f"{n:016b}"[::-1]))
            loads[shards[slot]] -= sizes[slot]
            loads[lightest] += sizes[slot]
            shards[slot] = lightest


def carry_over(
    slots: Mapping[IPNetwork, int], members: Mapping[int, str], domain: DomainConfig
) -> SlotAssignment:
    """Return a stored assignment, as far as the config still has its members and its addresses."""
    assert domain.cluster is not None
    shards = tuple(
        next((shard for old, shard in slots.items() if slot.network_address in old), -1)
        for slot in domain.slots
    )
    known = [name for name in members.values() if name in domain.cluster.members]
    return assign_slots(SlotAssignment(shards, members), known, len(known), domain)
