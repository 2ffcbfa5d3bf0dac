"""Finding a cluster's slots. They follow from the config alone, so no sensor move changes one."""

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
    """A local prefix, cut where it spans several slots."""
    if domain.cluster is None:
        return [prefix]
    first, last = slot_of(domain, prefix.network_address), slot_of(domain, prefix.broadcast_address)
    return [prefix] if first == last or last is None else domain.slots[first : last + 1]


@dataclass(frozen=True)
class SlotAssignment:
    # By slot. Both are empty when no member is left.
    seats: tuple[int, ...] = ()
    members: Mapping[int, str] = field(default_factory=dict)

    def member_for(self, slot: int | None) -> str | None:
        """What has no local address goes with the first slot."""
        return self.members[self.seats[slot or 0]] if self.seats else None

    def slots_of(self, member: str, domain: DomainConfig) -> list[IPNetwork]:
        return [
            prefix for slot, prefix in enumerate(domain.slots) if self.member_for(slot) == member
        ]

    def shares(self, domain: DomainConfig) -> dict[str, float]:
        shares = dict.fromkeys(self.members.values(), 0.0)
        for seat, share in zip(self.seats, address_shares(domain.slots), strict=False):
            shares[self.members[seat]] += share
        return shares


def reseat(
    before: SlotAssignment, usable: Sequence[str], wanted: int, domain: DomainConfig
) -> SlotAssignment:
    """Seat `wanted` of the usable members: those that have a seat, and then the first."""
    kept = [(seat, name) for seat, name in sorted(before.members.items()) if name in usable]
    members = dict(kept[:wanted])
    spare = [name for name in usable if name not in members.values()][: wanted - len(members)]
    vacant = sorted(before.members.keys() - members.keys())
    new = (seat for seat in count() if seat not in before.members)
    for name in spare:
        members[vacant.pop(0) if vacant else next(new)] = name
    if not members:
        return SlotAssignment()
    seats = list(before.seats) or [-1] * len(domain.slots)
    if members.keys() != before.members.keys() or not members.keys() >= set(seats):
        _even_out(seats, sorted(members), domain)
    return SlotAssignment(tuple(seats), members)


def _even_out(seats: list[int], present: list[int], domain: DomainConfig) -> None:
    for version in (4, 6):
        sizes = {n: p.num_addresses for n, p in enumerate(domain.slots) if p.version == version}
        loads = {
            seat: sum(size for n, size in sizes.items() if seats[n] == seat) for seat in present
        }
        for slot in sorted(sizes, key=sizes.__getitem__, reverse=True):
            if seats[slot] not in loads:
                seats[slot] = min(loads, key=loads.__getitem__)
                loads[seats[slot]] += sizes[slot]
        while True:
            lightest = min(loads, key=loads.__getitem__)
            # A move is worth it only if both seats end up below what the giver had.
            offers = [n for n in sizes if loads[lightest] + sizes[n] < loads[seats[n]]]
            if not offers:
                break
            # Busy hosts tend to be neighbours. Going by the lowest bits first scatters the moves.
            slot = max(offers, key=lambda n: (loads[seats[n]], sizes[n], f"{n:016b}"[::-1]))
            loads[seats[slot]] -= sizes[slot]
            loads[lightest] += sizes[slot]
            seats[slot] = lightest


def carry_over(
    slots: Mapping[IPNetwork, int], members: Mapping[int, str], domain: DomainConfig
) -> SlotAssignment:
    """A stored seating, as far as the config still has its members and its addresses."""
    assert domain.cluster is not None
    seats = tuple(
        next((seat for old, seat in slots.items() if slot.network_address in old), -1)
        for slot in domain.slots
    )
    known = [name for name in members.values() if name in domain.cluster.members]
    return reseat(SlotAssignment(seats, members), known, len(known), domain)
