"""Which member of a cluster serves which slots.

Slots belong to seats, and a member sits in a seat. So a standby takes over with one change,
and slots move only when the number of seats does.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count

from spillway.api.values import IPNetwork
from spillway.config.network import Domain
from spillway.core.assignment import address_shares
from spillway.core.entries import Direction, Group, Output, Via
from spillway.core.inlets import inlets

# The top byte of a group's id, "S", tells ours from other programs'.
_GROUP_MARK = 0x53


@dataclass(frozen=True)
class Seating:
    # By slot. Both are empty when no member is left.
    seats: tuple[int, ...] = ()
    members: Mapping[int, str] = field(default_factory=dict)

    def member_for(self, slot: int | None) -> str | None:
        """What has no local address goes with the first slot."""
        return self.members[self.seats[slot or 0]] if self.seats else None

    def slots_of(self, member: str, domain: Domain) -> list[IPNetwork]:
        return [
            prefix for slot, prefix in enumerate(domain.slots) if self.member_for(slot) == member
        ]

    def shares(self, domain: Domain) -> dict[str, float]:
        shares = dict.fromkeys(self.members.values(), 0.0)
        for seat, share in zip(self.seats, address_shares(domain.slots), strict=False):
            shares[self.members[seat]] += share
        return shares


def reseat(before: Seating, usable: Sequence[str], wanted: int, domain: Domain) -> Seating:
    """Seat `wanted` of the usable members: those that have a seat, and then the first."""
    kept = [(seat, name) for seat, name in sorted(before.members.items()) if name in usable]
    members = dict(kept[:wanted])
    spare = [name for name in usable if name not in members.values()][: wanted - len(members)]
    vacant = sorted(before.members.keys() - members.keys())
    new = (seat for seat in count() if seat not in before.members)
    for name in spare:
        members[vacant.pop(0) if vacant else next(new)] = name
    if not members:
        return Seating()
    seats = list(before.seats) or [-1] * len(domain.slots)
    if members.keys() != before.members.keys() or not members.keys() >= set(seats):
        _even_out(seats, sorted(members), domain)
    return Seating(tuple(seats), members)


def _even_out(seats: list[int], present: list[int], domain: Domain) -> None:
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
    slots: Mapping[IPNetwork, int], members: Mapping[int, str], domain: Domain
) -> Seating:
    """A stored seating, as far as the config still has its members and its addresses."""
    assert domain.cluster is not None
    seats = tuple(
        next((seat for old, seat in slots.items() if slot.network_address in old), -1)
        for slot in domain.slots
    )
    known = [name for name in members.values() if name in domain.cluster.members]
    return reseat(Seating(seats, members), known, len(known), domain)


def group_of(domain: Domain, seat: int, direction: Direction) -> Group:
    return Group(
        _GROUP_MARK << 24 | (domain.wan_port or 0) << 8 | seat << 1 | (direction is Direction.IN)
    )


def group_conflict(
    domains: Collection[Domain], groups: Mapping[int, int | None], ports: Collection[int]
) -> str | None:
    """Why these domains cannot use groups on a switch that has `groups`, each with its port.

    A group with one of our ids is another program's, unless it leads to one of our `ports`.
    """
    for domain in (each for each in domains if each.cluster):
        if (domain.wan_port or 0) > 0xFFFF:
            return f"port {domain.wan_port} is too high to be part of a group's id"
        first = group_of(domain, 0, Direction.OUT).id
        for group, port in groups.items():
            if first <= group <= first | 0xFF and port not in ports:
                return f"group {group} seems to be another program's; delete it if it is not"
    return None


def ports(seating: Seating, domain: Domain) -> dict[tuple[int, Direction], int]:
    """Where each seat's traffic enters its member, in each direction."""
    assert domain.cluster is not None
    members = {seat: domain.cluster.members[name] for seat, name in seating.members.items()}
    return {
        (seat, direction): member.lan_port if direction is Direction.OUT else member.wan_port
        for seat, member in members.items()
        for direction in Direction
    }


def routes(seating: Seating, domain: Domain, *, groups: bool) -> dict[Via, tuple[Output, ...]]:
    assert domain.cluster is not None
    into, found = ports(seating, domain), dict[Via, tuple[Output, ...]]()
    for host in (None, *(slot.network_address for slot in domain.slots)):
        for _, direction, [via], direct in inlets(domain, host):
            assert isinstance(via, Via)
            if not seating.seats:
                found[via] = direct if domain.cluster.when_all_fail == "open" else ()
            else:
                seat = seating.seats[via.slot or 0]
                found[via] = (
                    group_of(domain, seat, direction) if groups else into[seat, direction],
                )
    return found
