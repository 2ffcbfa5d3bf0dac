"""Which transfers to measure, and running them with their baseline."""

from collections.abc import Sequence
from itertools import groupby, product
from typing import NamedTuple

from spillway_lab.bench.common import Spread, tell
from spillway_lab.bench.testbed import TOOLS, capped_lab
from spillway_lab.bench.transfer_trial import (
    PATHS,
    Case,
    Trial,
    count_data_at_firewall,
    length_of,
    trial,
)

RTTS_MS = 0, 7, 100, 200, 400
TARGET_RTTS_MS = 7, 100
STREAMS = 1, 2, 4
CONGESTION = "cubic", "bbr", "reno"
FIREWALL_MBPS = 50
# A trial lasts this long, or this many round trips if that is longer.
_SECONDS, _ROUND_TRIPS = 4.0, 16
_PAIR = "direct", "reactive"

Paths = dict[Case, Sequence[str]]

# Each tool meets each number of streams and each algorithm at both of the target's round trips.
SWEEP: Paths = {
    Case(0, "gridftp", 2, "cubic"): _PAIR,
    Case(7, "gridftp", 1, "cubic"): PATHS,
    Case(7, "gridftp", 2, "bbr"): _PAIR,
    Case(7, "gridftp", 4, "reno"): _PAIR,
    Case(7, "iperf3", 1, "bbr"): _PAIR,
    Case(7, "iperf3", 2, "reno"): _PAIR,
    Case(7, "iperf3", 4, "cubic"): _PAIR,
    Case(100, "gridftp", 1, "reno"): _PAIR,
    Case(100, "gridftp", 2, "cubic"): PATHS,
    Case(100, "gridftp", 4, "bbr"): _PAIR,
    Case(100, "iperf3", 1, "cubic"): _PAIR,
    Case(100, "iperf3", 2, "bbr"): PATHS,
    Case(100, "iperf3", 4, "reno"): _PAIR,
    Case(200, "iperf3", 2, "cubic"): _PAIR,
    Case(400, "gridftp", 4, "bbr"): _PAIR,
}
QUICK: Paths = {Case(7, "gridftp", 2, "cubic"): PATHS, Case(7, "iperf3", 1, "bbr"): _PAIR}


def every_combination(
    rtts: Sequence[int],
    tools: Sequence[str],
    streams: Sequence[int],
    congestion: Sequence[str],
    paths: Sequence[str],
) -> Paths:
    """An empty choice stands for every value. The baseline is always among the paths."""
    cases = product(rtts or RTTS_MS, tools or TOOLS, streams or STREAMS, congestion or CONGESTION)
    chosen = [path for path in PATHS if path in ("direct", *(paths or PATHS))]
    return {Case(*each): chosen for each in cases}


class Plan(NamedTuple):
    paths: Paths
    repeats: int
    cap_mbps: int
    seconds: float | None = None

    @property
    def needs_zeek(self) -> bool:
        return any("reactive" in paths for paths in self.paths.values())

    def seconds_of(self, case: Case) -> float:
        return self.seconds or max(_SECONDS, _ROUND_TRIPS * case.rtt_ms / 1000)

    def estimate_seconds(self) -> float:
        # Logging in and opening the streams takes about ten round trips.
        return self.repeats * sum(
            length_of(path, self.seconds_of(case)) + 0.4 + case.rtt_ms / 100
            for case, paths in self.paths.items()
            for path in paths
        )


class Result(NamedTuple):
    case: Case
    seconds: float
    trials: dict[str, list[Trial]]

    def mbps(self, path: str) -> Spread:
        return Spread.of(each.mbps for each in self.trials[path])

    def retransmitted(self, path: str) -> Spread:
        return Spread.of(each.retransmitted for each in self.trials[path])

    def typical(self, path: str) -> Trial:
        trials = sorted(self.trials[path], key=lambda each: each.mbps)
        return trials[(len(trials) - 1) // 2]

    @property
    def reactive_over_direct(self) -> float | None:
        if "reactive" not in self.trials:
            return None
        return round(self.mbps("reactive").median / self.mbps("direct").median, 3)

    @property
    def bypassed_first(self) -> list[Trial]:
        return [each for each in self.trials.get("reactive", []) if each.firewall_bytes == 0]


def worst_ratio(results: Sequence[Result]) -> float | None:
    """Among the target's round trips, or among all if none of those was measured."""
    chosen = [r for r in results if r.case.rtt_ms in TARGET_RTTS_MS] or results
    ratios = (r.reactive_over_direct for r in chosen)
    return min((ratio for ratio in ratios if ratio is not None), default=None)


def measure(plan: Plan) -> list[Result]:
    results: list[Result] = []
    for rtt_ms, cases in groupby(plan.paths, key=lambda case: case.rtt_ms):
        with capped_lab(rtt_ms, plan.cap_mbps, FIREWALL_MBPS, zeek=plan.needs_zeek) as bed:
            count_data_at_firewall()
            # The first transfer pays for ARP, and for code that runs for the first time.
            trial(bed, Case(rtt_ms, "gridftp", 1, "reno"), "reactive", 0.1)
            for case in cases:
                tell(f"{case} ({len(results) + 1} of {len(plan.paths)})")
                paths, seconds = plan.paths[case], plan.seconds_of(case)
                result = Result(case, seconds, {path: [] for path in paths})
                # The paths take turns, so that a busy moment does not fall on one alone.
                for _, path in product(range(plan.repeats), paths):
                    result.trials[path].append(trial(bed, case, path, seconds))
                results.append(result)
    return results
