"""Plan a seeded order of faults, in rounds. In a round, each begins while another is active."""

import math
import random
from collections.abc import Collection, Sequence
from typing import NamedTuple

from spillway_lab.bench.faults.kinds import KINDS

MOST_AT_ONCE = 3
_ROUND_SIZES = 4, 8


class Step(NamedTuple):
    kind: str
    # The fault begins at this step if this is true, and otherwise it ends.
    begins: bool


def plan(kinds: Collection[str], count: int | None, seed: int) -> list[list[Step]]:
    """Plan `count` faults, or with None enough to cover every kind. Unused kinds come first."""
    rng, unmet, rounds = random.Random(seed), set(kinds), []
    left = math.inf if count is None else count
    while unmet if count is None else left:
        size = rng.randint(*_ROUND_SIZES)
        if count is None:
            # Each kind that opens a round needs one, and they share the other kinds.
            size = max(2, math.ceil(len(unmet) / max(1, sum(KINDS[k].opens for k in unmet))))
        # The last round takes in any single fault that is left, since that could overlap nothing.
        size = int(left) if left < size + 2 else size
        rounds.append(_round(list(kinds), size, unmet, rng))
        left -= len(faults_of(rounds[-1]))
    return rounds


def faults_of(steps: Sequence[Step]) -> list[str]:
    return [step.kind for step in steps if step.begins]


def _round(kinds: list[str], size: int, unmet: set[str], rng: random.Random) -> list[Step]:
    steps: list[Step] = []
    active: list[str] = []

    def begin(choices: list[str]) -> None:
        choices = [name for name in choices if name in unmet] or choices
        [name] = rng.choices(choices, [KINDS[name].weight for name in choices])
        unmet.discard(name)
        active.append(name)
        steps.append(Step(name, True))

    def end() -> None:
        steps.append(Step(active.pop(rng.randrange(len(active))), False))

    begin([name for name in kinds if name in unmet and KINDS[name].opens] or kinds)
    while len(faults_of(steps)) < size:
        choices = [name for name in kinds if _may_join(name, active)]
        must_end = not choices or len(active) == MOST_AT_ONCE or rng.random() < 0.5
        if len(active) > 1 and must_end:
            end()
        elif choices:
            begin(choices)
        else:
            break
    while active:
        end()
    return steps


def _may_join(name: str, active: list[str]) -> bool:
    taken = {part for other in active for part in KINDS[other].parts.split()}
    return not KINDS[name].opens and taken.isdisjoint(KINDS[name].parts.split())
