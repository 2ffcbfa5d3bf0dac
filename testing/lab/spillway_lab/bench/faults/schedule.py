"""A seeded order of faults, in rounds. Within a round, each begins while another lasts."""

import math
import random
from collections.abc import Collection, Sequence
from typing import NamedTuple

from spillway_lab.bench.faults.kinds import KINDS

MOST_AT_ONCE = 3
_ROUND_SIZES = 4, 8


class Step(NamedTuple):
    kind: str
    # Otherwise it ends.
    begins: bool


def plan(kinds: Collection[str], count: int | None, seed: int) -> list[list[Step]]:
    """`count` faults or, with None, enough to meet every kind. Kinds not yet met come first."""
    chance, unmet, rounds = random.Random(seed), set(kinds), []
    left = math.inf if count is None else count
    while unmet if count is None else left:
        size = chance.randint(*_ROUND_SIZES)
        if count is None:
            # Each kind that opens a round needs one, and they share the other kinds.
            size = max(2, math.ceil(len(unmet) / max(1, sum(KINDS[k].opens for k in unmet))))
        # A last round of one could overlap nothing.
        size = int(left) if left < size + 2 else size
        rounds.append(_round(list(kinds), size, unmet, chance))
        left -= len(faults_of(rounds[-1]))
    return rounds


def faults_of(steps: Sequence[Step]) -> list[str]:
    return [step.kind for step in steps if step.begins]


def _round(kinds: list[str], size: int, unmet: set[str], chance: random.Random) -> list[Step]:
    steps: list[Step] = []
    lasting: list[str] = []

    def begin(choices: list[str]) -> None:
        choices = [name for name in choices if name in unmet] or choices
        [name] = chance.choices(choices, [KINDS[name].weight for name in choices])
        unmet.discard(name)
        lasting.append(name)
        steps.append(Step(name, True))

    def end() -> None:
        steps.append(Step(lasting.pop(chance.randrange(len(lasting))), False))

    begin([name for name in kinds if name in unmet and KINDS[name].opens] or kinds)
    while len(faults_of(steps)) < size:
        choices = [name for name in kinds if _may_join(name, lasting)]
        crowded = not choices or len(lasting) == MOST_AT_ONCE or chance.random() < 0.5
        if len(lasting) > 1 and crowded:
            end()
        elif choices:
            begin(choices)
        else:
            break
    while lasting:
        end()
    return steps


def _may_join(name: str, lasting: list[str]) -> bool:
    taken = {part for other in lasting for part in KINDS[other].parts.split()}
    return not KINDS[name].opens and taken.isdisjoint(KINDS[name].parts.split())
