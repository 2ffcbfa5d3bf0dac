"""One run: a seeded order of faults, a verdict after each, and the totals."""

import math
import random
import statistics
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict
from time import monotonic
from typing import Any

from spillway_lab.bench.faults.judge import Harm
from spillway_lab.bench.faults.kinds import KINDS, Turn
from spillway_lab.bench.faults.referee import Referee
from spillway_lab.bench.faults.stage import find_libfaketime, staged
from spillway_lab.requirements import LabError, find_zeek

_STEPS = "block", "bypass", "renewal", "revoke"


def lacking() -> set[str]:
    """What some kinds need, and this machine does not have."""
    missing = set() if find_libfaketime() else {"libfaketime"}
    try:
        find_zeek()
    except LabError:
        missing.add("Zeek")
    return missing


def plan(kinds: Collection[str], count: int, seed: int) -> list[str]:
    """Every kind once, if `count` allows, and the rest drawn by weight."""
    chance, names = random.Random(seed), list(kinds)
    weights = [KINDS[name].weight for name in names]
    order = chance.sample(names, min(count, len(names)))
    order += chance.choices(names, weights, k=count - len(order))
    chance.shuffle(order)
    return order


def measure(
    order: Sequence[str], seed: int, longest: float, tell: Callable[[str], None], *, zeek: bool
) -> dict[str, Any]:
    recoveries: dict[str, list[float]] = {name: [] for name in KINDS if name in order}
    with staged(zeek=zeek) as stage:
        referee, began = Referee(stage, seed, tell), monotonic()
        with referee.watching():
            referee.settle()
            for number, name in enumerate(order, start=1):
                try:
                    referee.wait_for_load()
                    referee.recoveries.clear()
                    KINDS[name].strike(Turn(referee, random.Random(f"{seed}/{number}"), longest))
                    referee.settle()
                except LabError as error:
                    raise LabError(f"at fault {number}, {name}: {error}") from None
                # Some faults are judged at more than one point.
                recoveries[name].append(took := max(referee.recoveries))
                verdict = f"right after {took:.1f} s" if took < math.inf else "stayed wrong"
                tell(f"{number}/{len(order)} {name}: {verdict}")
    harms = Counter(harm for harm, _ in referee.findings)
    return {
        "faults": len(order),
        **{harm.value: harms[harm] for harm in Harm},
        "seed": seed,
        "seconds": round(monotonic() - began),
        "kinds": {name: _summary(times) for name, times in recoveries.items()},
        "confirmed": {step: referee.churn.answers[step] for step in _STEPS},
        "bypasses_that_gave_way": referee.churn.answers["gave_way"],
        "zeek_shunts": len(referee.zeek_shunts),
        "refusals": dict(referee.churn.refusals),
        "table_readings": referee.readings,
        "long_transfer": asdict(referee.long),
        "short_transfers": asdict(referee.short),
        "findings": [finding._asdict() for finding in referee.findings.values()],
    }


def _summary(recoveries: Sequence[float]) -> dict[str, float | None]:
    times = [each for each in recoveries if each < math.inf]
    return {
        "faults": len(recoveries),
        "median_recovery_s": round(statistics.median(times), 2) if times else None,
        "worst_recovery_s": round(max(times), 2) if times else None,
    }
