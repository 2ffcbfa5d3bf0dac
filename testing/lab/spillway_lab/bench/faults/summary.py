"""The table of how long each kind of fault took to get over."""

import math
import statistics
from collections.abc import Mapping, Sequence

from spillway_lab.bench.common import print_markdown

Summary = dict[str, float | None]


def summary_of(what: str, seconds: Sequence[float | None]) -> Summary:
    """Sum up one kind's faults. Those with None or infinity have no time."""
    times = [each for each in seconds if each is not None and each < math.inf]
    return {
        "faults": len(seconds),
        f"median_{what}_s": round(statistics.median(times), 2) if times else None,
        f"worst_{what}_s": round(max(times), 2) if times else None,
    }


def print_kinds(what: str, kinds: Mapping[str, Summary], no_time: str) -> None:
    print_markdown(
        ["Fault", "Times", f"Median {what}", "Worst"],
        (
            (name, faults, *(no_time if s is None else f"{s:.1f} s" for s in seconds))
            for name, summary in kinds.items()
            for faults, *seconds in [summary.values()]
        ),
    )
