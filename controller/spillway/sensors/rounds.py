"""One round of balancing: take in the readings, and decide whether to act.

The balancer is either settled or working. It starts work only when a group has been well off
its share for several rounds, and then goes on until all are close to theirs. The gap between
the two is what keeps noise from moving anything.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from spillway.api.values import IPNetwork
from spillway.model.assignment import NO_GROUP, Assignment, Piece, address_shares, even_split
from spillway.model.topology import DomainConfig
from spillway.sensors import grain, moves
from spillway.sensors.parts import Part, Room
from spillway.sensors.patience import Patience
from spillway.util.prefix_map import position

# Work ends when no group is further above its share than this, or than the noise.
AIM = 0.029
_SMOOTHING = 0.4
_NEWS = 0.15
_MOST_NOISE = 0.25
_ROUNDS_TO_START = 3
_WARMTH_PER_ROUND = 0.25
_SOLID = 0.85
# A sensor's load is steered to the middle of this band, and left alone inside it.
_LOAD_BAND = 0.7, 0.9
# Even a sensor that says it is overwhelmed is offered this share of its capacity.
_LOWEST_CEILING = 1e-4
_LEAST_RECOVERY = 1.25


@dataclass(frozen=True)
class Reading:
    """Bits a second since the last round."""

    # In the order of the pieces. None for one that could not be measured.
    rates: Sequence[float | None]
    # By group: the copies that no piece accounts for.
    fixed: Mapping[str, float] = field(default_factory=dict)
    # By group: the load of its busiest sensor, if newly reported. Above 1, it drops packets.
    loads: Mapping[str, float] = field(default_factory=dict)
    pinned: Collection[IPNetwork] = ()


@dataclass(frozen=True)
class Balance:
    parts: tuple[Part, ...]
    # The groups in service, and how much of its share each is given yet.
    warmth: Mapping[str, float]
    fixed: Mapping[str, float] = field(default_factory=dict)
    # What groups can take by their sensors' reports, where that is below their capacity.
    ceilings: Mapping[str, float] = field(default_factory=dict)
    # The groups whose last report was of too much load.
    strained: frozenset[str] = frozenset()
    working: bool = True
    uneven_rounds: int = 0
    # How far a group's traffic typically is from what was expected, as a share of the mean.
    noise: float = 0.0
    patience: Patience = field(default_factory=Patience)

    @cached_property
    def assignment(self) -> Assignment:
        return Assignment(tuple(Piece(part.prefix, part.group) for part in self.parts))

    def rates(self) -> dict[str, float]:
        """What each group in service is sent."""
        rates = {name: self.fixed.get(name, 0.0) for name in self.warmth}
        for part in self.parts:
            if part.group in rates:
                rates[part.group] += part.rate
        return rates

    def headroom(self, domain: DomainConfig) -> dict[str, float]:
        rates = self.rates()
        return {name: room.ceiling - rates[name] for name, room in self.rooms(domain).items()}

    def rooms(self, domain: DomainConfig) -> dict[str, Room]:
        rooms = {}
        for name, warmth in self.warmth.items():
            capacity = domain.sensor_groups[name].capacity
            ceiling = self.ceilings.get(name, capacity)
            weight = capacity * max(warmth, _WARMTH_PER_ROUND)
            rooms[name] = Room(weight, ceiling, self.fixed.get(name, 0.0))
        return rooms

    def oversized(self, domain: DomainConfig) -> list[Part]:
        """The pieces that are too much for their sensors, and that are not being split further."""
        rooms = self.rooms(domain)
        return [
            part
            for part in self.parts
            if part.group in rooms
            and part.rate > rooms[part.group].ceiling
            and (not part.divisible or (part.cut_from is None and not self.working))
        ]


def begin(assignment: Assignment, domain: DomainConfig, *, working: bool = True) -> Balance:
    """Start from an assignment, cut down to the budget if it was made under a larger one."""
    if not domain.balancer.adaptive:
        fixed, working = even_split(domain), True
        if [p.prefix for p in fixed.pieces] != [p.prefix for p in assignment.pieces]:
            assignment = fixed
    bits = domain.balancer.bits_to_split
    parts = [Part(prefix, group, bits(prefix) > 0) for prefix, group in assignment.pieces]
    if (over := len(parts) + 1 - domain.budget) > 0:
        parts = grain.merge(parts, over, domain, lambda a, b: a.group != b.group)
    used = {part.group for part in parts} & domain.sensor_groups.keys()
    return Balance(_in_order(parts), dict.fromkeys(sorted(used), 1.0), working=working)


def fall_back(balance: Balance, assignment: Assignment, domain: DomainConfig) -> Balance:
    """Give up a change, and keep what is known of the groups and of the pieces that remain."""
    known, again = {p.prefix: p for p in balance.parts}, begin(assignment, domain, working=False)
    parts = tuple(known.get(p.prefix, p)._replace(group=p.group) for p in again.parts)
    balance = replace(balance, parts=parts, working=again.working)
    return with_groups(balance, balance.warmth, domain)


def with_groups(balance: Balance, groups: Collection[str], domain: DomainConfig) -> Balance:
    """Empty the groups that are no longer in service, at once. New ones fill in later rounds."""
    warmth = {name: balance.warmth.get(name, 0.0) for name in sorted(groups)}
    ceilings = {name: rate for name, rate in balance.ceilings.items() if name in groups}
    strained = balance.strained.intersection(groups)
    patience = balance.patience if warmth == balance.warmth else Patience()
    balance = replace(
        balance, warmth=warmth, ceilings=ceilings, strained=strained, patience=patience
    )
    if not groups:
        return replace(balance, parts=tuple(p._replace(group=NO_GROUP) for p in balance.parts))
    if all(part.group in warmth for part in balance.parts):
        return balance
    weights = (part.rate for part in _with_background(balance.parts, groups, domain))
    parts = moves.evacuate(balance.parts, balance.rooms(domain), weights)
    return replace(balance, parts=_in_order(parts))


def next_round(balance: Balance, reading: Reading, domain: DomainConfig) -> Balance:
    settings, before = domain.balancer, balance.headroom(domain)
    balance = _absorb(balance, reading)
    if not balance.warmth:
        return balance
    warming = min(balance.warmth.values()) < 1
    if not settings.adaptive:
        return _refill(_warmer(balance), domain) if warming or balance.working else balance
    measured = all(part.cut_from is None for part in balance.parts)
    if measured and settings.use_load:
        balance = _heed_loads(balance, reading.loads, domain)
    patience = Patience() if warming else balance.patience.drifted(before, balance.headroom(domain))
    balance = replace(balance, patience=patience)
    return _decide(_warmer(balance), domain, warming) if measured else balance


def _decide(balance: Balance, domain: DomainConfig, warming: bool) -> Balance:
    settings, rates, rooms = domain.balancer, balance.rates(), balance.rooms(domain)
    # So little traffic says nothing about the day ahead, and is no reason to move any.
    quiet = all(rates[name] <= settings.min_load * room.ceiling for name, room in rooms.items())
    if quiet and not warming and not balance.strained:
        return replace(balance, uneven_rounds=0)

    slack = max(AIM, 2 * balance.noise)
    tolerance = max(settings.tolerance, 2 * slack)
    parts = _with_background(balance.parts, rooms, domain) if quiet else balance.parts
    plan = moves.Plan(parts, rooms, slack)
    patience = balance.patience.facing(plan.variance(), plan.shares, tolerance)
    balance = replace(balance, patience=patience)
    if patience.left <= 0:
        return replace(balance, working=False)
    if not balance.working and not warming:
        uneven = plan.is_uneven(tolerance)
        balance = replace(balance, uneven_rounds=balance.uneven_rounds + 1 if uneven else 0)
        if balance.uneven_rounds < _ROUNDS_TO_START:
            return balance
    after = _in_order(_work(plan, domain))
    changed = [p[:2] for p in after] != [p[:2] for p in balance.parts]
    if quiet:
        after = tuple(_with_background(after, rooms, domain, sign=-1))
    patience = patience.spent(plan.moved / (sum(plan.loads.values()) or 1)) if changed else patience
    return replace(balance, parts=after, working=changed, uneven_rounds=0, patience=patience)


def _absorb(balance: Balance, reading: Reading) -> Balance:
    worst, typical = _surprises(balance, reading)
    # What is far beyond the noise is taken as it is: a mean would trail a step, and keep a burst.
    gain = 1.0 if worst > max(_NEWS, 4 * balance.noise) else _SMOOTHING
    # It grows in small steps, so that one real change is not taken for noise.
    typical = min(typical, 2 * balance.noise + AIM, _MOST_NOISE)
    noise = balance.noise + _SMOOTHING / 2 * (typical - balance.noise)

    parts, pinned, patience = [], set(reading.pinned), balance.patience
    for part, seen in zip(balance.parts, reading.rates, strict=True):
        prefix, group, divisible, rate, cut_from, solid, was_held, rest = part
        held = bool(pinned) and prefix in pinned
        if was_held and not held and cut_from is None:
            patience = Patience()
        if seen is not None and cut_from is None:
            rate += gain * (seen - rate)
        elif seen is not None and cut_from is not None:
            rate, solid, cut_from = seen, seen > _SOLID * cut_from, None
        parts.append(Part(prefix, group, divisible, rate, cut_from, solid, held, rest and rest - 1))
    fixed = {
        name: (before := balance.fixed.get(name, now)) + gain * (now - before)
        for name, now in reading.fixed.items()
    }
    return replace(balance, parts=tuple(parts), fixed=fixed, noise=noise, patience=patience)


def _surprises(balance: Balance, reading: Reading) -> tuple[float, float]:
    """How far groups are from what was expected, as a share of the mean: at worst, and typically.

    The latter leaves out what all traffic does together, and what one group does alone.
    """
    expected = {name: balance.fixed.get(name, 0.0) for name in balance.warmth}
    found = {name: reading.fixed.get(name, 0.0) for name in balance.warmth}
    guessed = 0.0
    for part, seen in zip(balance.parts, reading.rates, strict=True):
        if seen is None or part.cut_from is not None or part.group not in found:
            guessed += part.rate
        else:
            expected[part.group] += part.rate
            found[part.group] += seen
    if not (total := sum(expected.values())):
        return math.inf, 0.0
    mean, growth = (total + guessed) / len(found), sum(found.values()) / total
    errors = sorted(abs(found[name] / (growth or 1) - expected[name]) for name in found)
    worst = max(abs(found[name] - expected[name]) for name in found)
    return worst / mean, errors[(len(errors) - 1) // 2] / mean


def _heed_loads(balance: Balance, loads: Mapping[str, float], domain: DomainConfig) -> Balance:
    """A sensor's load tells how much of its present kind of traffic it could take."""
    (low, high), ceilings, rates = _LOAD_BAND, dict(balance.ceilings), balance.rates()
    strained = set(balance.strained - loads.keys())
    for name in loads.keys() & rates.keys():
        capacity, load = domain.sensor_groups[name].capacity, loads[name]
        lowest = _LOWEST_CEILING * capacity
        ceiling = max(rates[name], lowest) * (low + high) / 2 / max(load, 0.01)
        if load > high:
            ceilings[name] = min(max(ceiling, lowest), capacity)
            strained.add(name)
        elif load < low and name in ceilings:
            ceilings[name] = min(max(ceiling, ceilings[name] * _LEAST_RECOVERY), capacity)
    return replace(balance, ceilings=ceilings, strained=frozenset(strained))


def _warmer(balance: Balance) -> Balance:
    warmth = {name: min(1.0, each + _WARMTH_PER_ROUND) for name, each in balance.warmth.items()}
    return replace(balance, warmth=warmth)


def _refill(balance: Balance, domain: DomainConfig) -> Balance:
    """A fixed split: pieces go back to their first group as it warms up."""
    homes = dict(even_split(domain).pieces)
    parts = [
        part._replace(group=home)
        if balance.warmth.get(home := homes[part.prefix], 0.0) > index / len(homes)
        and not part.pinned
        else part
        for index, part in enumerate(balance.parts)
    ]
    away = any(homes[p.prefix] != p.group and homes[p.prefix] in balance.warmth for p in parts)
    return replace(balance, parts=tuple(parts), working=away)


def _with_background(
    parts: Sequence[Part], groups: Iterable[str], domain: DomainConfig, sign: int = 1
) -> list[Part]:
    """The parts as if a little more traffic, or less, were spread over all addresses."""
    capacity = sum(domain.sensor_groups[name].capacity for name in groups)
    background = sign * capacity * max(domain.balancer.min_load, 1e-9)
    shares = address_shares(part.prefix for part in parts)
    return [
        part._replace(rate=max(0.0, part.rate + background * share), cut_from=math.inf)
        for part, share in zip(parts, shares, strict=True)
    ]


def _work(plan: moves.Plan, domain: DomainConfig) -> list[Part]:
    plan.settle()
    parts = plan.parts
    present = {id(part) for part in parts}
    chosen = {id(part): part for part in plan.to_split if id(part) in present}
    if not chosen:
        plan.swap_for_less()
        return plan.parts
    gaps = {name: plan.room_in(name) for name in plan.loads}
    mean = plan.mean

    def within_groups(part: Part, into: Part) -> float:
        rate = part.rate + into.rate
        if part.group != into.group or id(part) in chosen or id(into) in chosen:
            return math.inf
        if rate > plan.giant_rate(into.group):
            # It would only be split again.
            return math.inf
        # A group with too much needs its pieces as they are, but for the smallest.
        return rate if gaps[into.group] >= 0 or rate < mean * AIM / 4 else math.inf

    def across_groups(part: Part, into: Part) -> float:
        if part.group == into.group or id(part) in chosen or id(into) in chosen:
            return within_groups(part, into) / 100
        fits = part.movable and part.rate <= min(max(0.0, gaps[into.group]), mean / 8)
        return part.rate if fits else math.inf

    def merged(part: Part, into: Part) -> None:
        plan.moved += part.rate * (part.group != into.group)
        gaps[part.group] += part.rate
        gaps[into.group] -= part.rate

    # Merging across groups moves traffic, so it pays only for the least that is worth a round.
    for cost, bits in ((within_groups, grain.MAX_BITS), (across_groups, 2)):
        # One prefix of the budget stays spare, for the moment in which a change overlaps.
        lacking = len(parts) + grain.price(chosen.values(), bits, domain) + 1 - domain.budget
        if lacking > 0:
            parts = grain.merge(parts, lacking, domain, cost, merged)
    if (spare := domain.budget - 1 - len(parts)) <= 0:
        plan.swap_for_less()
        return plan.parts
    return grain.split(parts, list(chosen.values()), spare, domain)


def _in_order(parts: Iterable[Part]) -> tuple[Part, ...]:
    return tuple(sorted(parts, key=lambda part: position(part.prefix)))
