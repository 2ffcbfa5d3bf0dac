"""`spillway bench reaction`."""

from pathlib import Path
from statistics import median

import click

from spillway.cli.common import json_option, print_json
from spillway_lab.bench import common
from spillway_lab.bench.common import Spread, percentile
from spillway_lab.bench.reaction import BASELINE_STAGES, STAGES, Trial, measure

_NAMES = {"": "Spillway", "baseline_": "Zeek runs curl", "floor_": "A bare flow change"}


def _totals(trials: list[Trial]) -> dict[str, list[float]]:
    """By the prefix of their JSON keys."""
    return {
        "": [sum(trial.ours) for trial in trials],
        "baseline_": [sum(trial.baseline) for trial in trials],
        "floor_": [trial.floor for trial in trials],
    }


def _medians(stages: tuple[str, ...], times: list[tuple[float, ...]]) -> dict[str, float]:
    return {stage: round(median(t[n] for t in times), 2) for n, stage in enumerate(stages)}


@click.command()
@common.quick_option
@common.repeats_option
@common.plot_option
@json_option
def reaction(quick: bool, repeats: int | None, plot: Path | None, as_json: bool) -> None:
    """Time bypasses from the deciding packet, beside a Zeek that runs curl for each."""
    with common.sandboxed():
        runs = measure(repeats or (2 if quick else 5), 10 if quick else 100)
    trials = [trial for run in runs for trial in run]
    totals = _totals(trials)
    spreads = {way: Spread.of(median(_totals(run)[way]) for run in runs) for way in totals}
    stages = {
        "": _medians(STAGES, [trial.ours for trial in trials]),
        "baseline_": _medians(BASELINE_STAGES, [trial.baseline for trial in trials]),
    }
    share = median(totals[""]) / median(totals["baseline_"])
    if as_json:
        result: dict[str, object] = {"transfers": len(trials), "repeats": len(runs)}
        for way, times in totals.items():
            result[f"{way}p50_ms"] = round(median(times), 2)
            result[f"{way}p99_ms"] = round(percentile(times, 99), 2)
            result[f"{way}first_ms"] = round(times[0], 2)
            result[f"{way}p50_of_runs_ms"] = spreads[way].as_json(2)
        result |= {f"{way}stages_ms": each for way, each in stages.items()}
        print_json(result | {"over_baseline": round(share, 3)})
    else:
        common.print_markdown(
            ["Milliseconds", "Median", "Medians of the runs", "p99", "First", "Medians by stage"],
            (
                (
                    _NAMES[way],
                    f"{median(times):.2f}",
                    f"{spreads[way].low:.2f}\N{EN DASH}{spreads[way].high:.2f}",
                    f"{percentile(times, 99):.2f}",
                    f"{times[0]:.2f}",
                    ", ".join(f"{s.replace('_', ' ')} {t}" for s, t in stages.get(way, {}).items()),
                )
                for way, times in totals.items()
            ),
        )
        click.echo(
            f"\nFrom the deciding packet to the switch's confirmation, over {len(trials)} GridFTP "
            f"transfers each.\nSpillway takes {share:.2f} of the baseline's time."
        )
    if plot:
        _draw(totals, plot)


def _draw(totals: dict[str, list[float]], path: Path) -> None:
    with common.drawing(path, 7, 3.5) as figure:
        axes = figure.subplots()
        for way, times in totals.items():
            axes.ecdf(times, label=_NAMES[way])
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set(xlabel="Milliseconds to the switch's confirmation", ylabel="Share of transfers")
        axes.grid(alpha=0.3, which="both")
        figure.legend(loc="outside upper center", ncols=len(totals), frameon=False)
