"""One run: rounds of overlapping faults, a verdict after each round, and the totals."""

import math
import random
import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from time import monotonic
from typing import Any

from spillway_lab.bench.faults.judge import Harm
from spillway_lab.bench.faults.kinds import KINDS, Fault, Turn
from spillway_lab.bench.faults.referee import Load, Referee
from spillway_lab.bench.faults.schedule import Step, faults_of
from spillway_lab.bench.faults.stage import find_libfaketime, staged
from spillway_lab.processes import wait_for
from spillway_lab.requirements import LabError, find_zeek

_STEPS = "block", "bypass", "renewal", "revoke", "hold", "end"
# The seconds between two steps of a round: mostly a moment, and now and then up to the longest.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.03, 1.0
# Of each harm.
_FINDINGS_LISTED = 100


def lacking() -> set[str]:
    """What some kinds need, and this machine does not have."""
    missing = set() if find_libfaketime() else {"libfaketime"}
    try:
        find_zeek()
    except LabError:
        missing.add("Zeek")
    return missing


def measure(
    rounds: Sequence[Sequence[Step]],
    load: Load,
    seed: int,
    tell: Callable[[str], None],
    *,
    zeek: bool,
    source: Path | None,
) -> dict[str, Any]:
    order = [name for steps in rounds for name in faults_of(steps)]
    recoveries: dict[str, list[float]] = {name: [] for name in KINDS if name in order}
    with staged(zeek=zeek, source=source) as stage:
        if "second_controller" in order:
            # It learns whose switch this is. A table that a fault has emptied could not tell it.
            stage.start_second()
            with stage.second_target():
                wait_for("the second controller to connect", stage.second_is_connected)
        referee, began, done = Referee(stage, load, seed, tell), monotonic(), 0
        with referee.watching():
            referee.settle()
            for steps in rounds:
                names = faults_of(steps)
                try:
                    _play(steps, referee, random.Random(f"{seed}/{done}"))
                    took = referee.end_round()
                except LabError as error:
                    raise LabError(f"after fault {done}, in {', '.join(names)}: {error}") from None
                for name in names:
                    recoveries[name].append(took)
                done += len(names)
                verdict = f"right after {took:.1f} s" if took < math.inf else "stayed wrong"
                tell(f"{done}/{len(order)} {', '.join(names)}: {verdict}")
    found = {harm: [f for f in referee.findings.values() if f.harm is harm] for harm in Harm}
    sizes, counts = Counter(len(faults_of(steps)) for steps in rounds), referee.counts
    return {
        "faults": len(order),
        **{harm.value: len(found[harm]) for harm in Harm},
        "overlapping_faults": len(order) - sizes[1],
        "seed": seed,
        "seconds": round(monotonic() - began),
        "kinds": {name: _summary(times) for name, times in recoveries.items()},
        "confirmed": {step: referee.churn.answers[step] for step in _STEPS},
        "confirmations": {name: counts[name] for name in ("checked", "excused")},
        "packets": {name: counts[name] for name in ("forbidden_sent", "allowed_passed")},
        "latest_packet_s": round(referee.latest_packet, 2),
        "most_entries": referee.most_entries,
        "bypasses_that_gave_way": referee.churn.answers["gave_way"],
        "zeek_shunts": len(referee.zeek_shunts),
        "refusals": dict(referee.churn.refusals),
        "table_readings": counts["readings"],
        "long_transfer": asdict(referee.long),
        "short_transfers": asdict(referee.short),
        "findings": [f._asdict() for each in found.values() for f in each[:_FINDINGS_LISTED]],
    }


def _play(steps: Sequence[Step], referee: Referee, chance: random.Random) -> None:
    lasting: dict[str, Fault] = {}
    with ExitStack() as cleanup:
        for number, (name, begins) in enumerate(steps):
            if number:
                time.sleep(_SHORTEST_PAUSE + _LONGEST_PAUSE * chance.random() ** 5)
            if begins:
                turn = Turn(referee, random.Random(chance.random()), first=not number)
                lasting[name] = cleanup.enter_context(closing(KINDS[name].strike(turn)))
            next(lasting[name], None)


def _summary(recoveries: Sequence[float]) -> dict[str, float | None]:
    times = [each for each in recoveries if each < math.inf]
    return {
        "faults": len(recoveries),
        "median_recovery_s": round(statistics.median(times), 2) if times else None,
        "worst_recovery_s": round(max(times), 2) if times else None,
    }
