"""`spillway bench rate`."""

from pathlib import Path
from statistics import harmonic_mean, median

import click

from spillway.cli.common import json_option, print_json
from spillway_lab.bench import common
from spillway_lab.bench.common import Spread, percentile
from spillway_lab.bench.rate import ENTRIES_PER_SHUNT, Level, Plan, measure

# The probe outlasts the longest pause between two readings of the table, which is 10 s.
_FULL = Plan(sizes=(1000, 10_000), repeats=7, batch=1000, probe_seconds=13, restarts=3)
_QUICK = Plan(sizes=(100, 1000), repeats=3, batch=300, probe_seconds=1.5, restarts=1)


@click.command()
@common.quick_option
@common.repeats_option
@common.plot_option
@json_option
def rate(quick: bool, repeats: int | None, plot: Path | None, as_json: bool) -> None:
    """Count confirmed, stored shunts a second, beside a plain os-ken application."""
    plan = _QUICK if quick else _FULL
    with common.sandboxed():
        levels = measure(plan._replace(repeats=repeats or plan.repeats))
    # Over all batches: a median could leave out those that met a reading of the counters.
    growth = harmonic_mean(levels[0].shunts_per_s) / harmonic_mean(levels[-1].shunts_per_s)
    if as_json:
        print_json(
            {
                "shunts_per_s": round(median(levels[-1].shunts_per_s)),
                "baseline_shunts_per_s": round(median(levels[-1].baseline_shunts_per_s)),
                "ends_per_s": round(median(levels[-1].ends_per_s)),
                "cost_growth": round(growth, 2),
                "memory_mb": round(levels[-1].memory_mb),
                "slowest_answer_ms": round(max(max(level.answers_ms) for level in levels), 1),
                "levels": [_as_json(level) for level in levels],
            }
        )
    else:
        columns = [_column(level) for level in levels]
        common.print_markdown(
            ["Live shunts", *(f"{level.live:,}" for level in levels)],
            ([name, *(column[name] for column in columns)] for name in columns[0]),
        )
        click.echo(
            f"\nMedians, with the least and the greatest. A shunt has {ENTRIES_PER_SHUNT} entries."
            f"\nWith {levels[-1].live:,} live, each costs {growth:.2f} times what it does with "
            f"{levels[0].live:,}."
        )
    if plot:
        _draw(levels, plot)


def _as_json(level: Level) -> dict[str, object]:
    rates = "shunts_per_s", "baseline_shunts_per_s", "ends_per_s"
    repeated = *rates, "answers_ms", "reconcile_s", "refill_s"
    return {
        "live": level.live,
        **{name: Spread.of(getattr(level, name)).as_json() for name in repeated},
        "answers_p99_ms": round(percentile(level.answers_ms, 99), 2),
        "memory_mb": round(level.memory_mb),
    }


def _column(level: Level) -> dict[str, str]:
    return {
        "Confirmed, stored shunts a second": f"{Spread.of(level.shunts_per_s):,.0f}",
        "The plain os-ken application": f"{Spread.of(level.baseline_shunts_per_s):,.0f}",
        "Ends a second, at one deadline": f"{Spread.of(level.ends_per_s):,.0f}",
        "A lone request or revoke, ms": f"{Spread.of(level.answers_ms):.1f}",
        "The same, p99": f"{percentile(level.answers_ms, 99):.1f}",
        "Reconciling a whole table, s": f"{Spread.of(level.reconcile_s):.2f}",
        "Reconciling an empty table, s": f"{Spread.of(level.refill_s):.2f}",
        "The controller's peak memory, MB": f"{level.memory_mb:.0f}",
    }


def _draw(levels: list[Level], path: Path) -> None:
    with common.drawing(path, 8, 3.5) as figure:
        rates, answers = figure.subplots(1, 2)
        for shift, name, series in (
            (-0.2, "Spillway", [level.shunts_per_s for level in levels]),
            (0.2, "Plain os-ken", [level.baseline_shunts_per_s for level in levels]),
        ):
            spreads = [Spread.of(values) for values in series]
            whiskers = [[s.median - s.low for s in spreads], [s.high - s.median for s in spreads]]
            places = [number + shift for number in range(len(levels))]
            rates.bar(places, [s.median for s in spreads], 0.4, yerr=whiskers, label=name)
        rates.set_xticks(range(len(levels)), [f"{level.live:,} live" for level in levels])
        rates.set(ylabel="Shunts a second")
        rates.margins(y=0.2)
        rates.legend(ncols=2, frameon=False)
        for level in levels:
            answers.ecdf(level.answers_ms, complementary=True, label=f"{level.live:,} live")
        answers.set(xlabel="A lone request, ms", ylabel="Share that took longer", yscale="log")
        answers.legend(frameon=False)
