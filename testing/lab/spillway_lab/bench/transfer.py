"""`spillway bench transfer`: its options, its tables and its plot."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click

from spillway.cli.common import json_option, print_json
from spillway_lab.bench import common
from spillway_lab.bench import transfer_plan as plans
from spillway_lab.bench.common import Spread, print_markdown
from spillway_lab.bench.testbed import TOOLS, cap_option
from spillway_lab.bench.transfer_plan import FIREWALL_MBPS, Plan, Result
from spillway_lab.bench.transfer_trial import LATE_SECONDS, PATHS, length_of
from spillway_lab.requirements import LabError, find_zeek

F = TypeVar("F", bound=Callable[..., Any])

MAX_PLOTTED = 6
_NAMES = {
    "firewall": "Firewall only",
    "direct": "Direct",
    "reactive": "Reactive",
    "late": f"Bypass after {LATE_SECONDS:g} s",
}
_STYLES: dict[str, dict[str, Any]] = {
    "firewall": {"color": "tab:red"},
    "direct": {"color": "silver", "linewidth": 5},
    "reactive": {"color": "tab:blue"},
    "late": {"color": "tab:orange", "linestyle": "--"},
}


def _dimension(name: str, values: Sequence[object], what: str) -> Callable[[F], F]:
    return click.option(name, type=click.Choice(values), multiple=True, help=what)


@click.command()
@_dimension("--rtt", plans.RTTS_MS, "The round trip, in ms.")
@_dimension("--tool", TOOLS, "What sends.")
@_dimension("--streams", plans.STREAMS, "Parallel connections.")
@_dimension("--congestion", plans.CONGESTION, "The sender's algorithm.")
@_dimension("--path", PATHS, "What to set beside direct switching.")
@click.option("--all", "everything", is_flag=True, help="Every combination, which takes hours.")
@click.option(
    "--seconds",
    type=click.IntRange(1, 300),
    help="How long each rate is measured.  [default: 4, or 16 round trips if longer]",
)
@cap_option
@common.quick_option
@common.repeats_option
@common.plot_option
@json_option
def transfer(
    rtt: Sequence[int],
    tool: Sequence[str],
    streams: Sequence[int],
    congestion: Sequence[str],
    path: Sequence[str],
    everything: bool,
    seconds: int | None,
    cap: int,
    quick: bool,
    repeats: int | None,
    plot: Path | None,
    as_json: bool,
) -> None:
    """Compare transfers that Zeek has bypassed with direct switching and with the firewall.

    By default, a sweep of about 12 minutes meets every value below. Name some values, as often
    as you like, and it runs their every combination with all values of the other options.
    """
    chosen = rtt, tool, streams, congestion, path
    if quick and (everything or any(chosen)):
        raise click.UsageError("--quick has cases of its own; shorten yours with --seconds")
    if quick:
        plan = Plan(plans.QUICK, repeats or 1, cap, seconds or 2)
    else:
        paths = plans.every_combination(*chosen) if everything or any(chosen) else plans.SWEEP
        plan = Plan(paths, repeats or 3, cap, seconds)
    try:
        if plan.needs_zeek:
            find_zeek()
    except LabError as error:
        raise click.ClickException(
            f"{error}\nOnly the reactive path needs it; `--path firewall --path late` does not."
        ) from None
    with common.sandboxed():
        common.tell(f"{len(plan.paths)} cases, in about {plan.estimate_seconds() / 60:.1f} min")
        results = plans.measure(plan)
    if as_json:
        print_json(_as_json(plan, results))
    else:
        _show(plan, results)
    if plot:
        _draw(results, plot)


def _step(result: Result) -> float:
    """Over less than a round trip, a rate would only show TCP's bursts."""
    return max(0.2, result.case.rtt_ms / 1000)


def _as_json(plan: Plan, results: list[Result]) -> dict[str, object]:
    def of_path(result: Result, path: str) -> dict[str, object]:
        trials, end = result.trials[path], length_of(path, result.seconds)
        rates = result.typical(path).curve.rates(_step(result), end)
        return {
            "mbps": result.mbps(path).as_json(1),
            "retransmissions": result.retransmitted(path).as_json(),
            "firewall_data_bytes": Spread.of(each.firewall_bytes for each in trials).as_json(),
            "mbps_over_time": [round(rate, 1) for rate in rates],
        }

    first = [each for result in results for each in result.bypassed_first]
    return {
        "reactive_over_direct": plans.worst_ratio(results),
        "bypassed_first": len(first),
        "retransmissions_when_bypassed_first": sum(each.retransmitted for each in first),
        "repeats": plan.repeats,
        "emulated": {"cap_mbps": plan.cap_mbps, "firewall_mbps": FIREWALL_MBPS},
        "cases": [
            {
                **result.case._asdict(),
                "seconds": result.seconds,
                "step_seconds": _step(result),
                "reactive_over_direct": result.reactive_over_direct,
                "paths": {path: of_path(result, path) for path in result.trials},
            }
            for result in results
        ],
    }


def _show(plan: Plan, results: list[Result]) -> None:
    def headings(*paths: str) -> list[str]:
        return ["Case", *(h for path in paths for h in (f"{_NAMES[path]}, Mb/s", "Resent"))]

    def cells(result: Result, *paths: str) -> list[object]:
        row: list[object] = [result.case]
        for path in paths:
            row += f"{result.mbps(path):.0f}", f"{result.retransmitted(path):g}"
        return row

    if reactive := [r for r in results if "reactive" in r.trials]:
        print_markdown(
            [*headings("direct", "reactive"), "Ratio", "Bypass first"],
            (
                [
                    *cells(r, "direct", "reactive"),
                    f"{r.reactive_over_direct:.3f}",
                    f"{len(r.bypassed_first)} of {plan.repeats}",
                ]
                for r in reactive
            ),
        )
        first = [each.retransmitted for r in reactive for each in r.bypassed_first]
        click.echo(
            f"\nReactive over direct, in the worst case that counts for the target of 0.97: "
            f"{plans.worst_ratio(results):.3f}.\nThe bypass preceded the data in {len(first)} "
            f"transfers, which resent {sum(first)} segments.\n"
        )
    slow = [path for path in ("firewall", "late") if any(path in r.trials for r in results)]
    if slow or not reactive:
        rows = (cells(r, "direct", *slow) for r in results if r.trials.keys() >= set(slow))
        print_markdown(headings("direct", *slow), rows)
        click.echo()
    click.echo(
        f"Medians of {plan.repeats}, with the least and the greatest. A late bypass's rate is from "
        f"{LATE_SECONDS:g} s on.\nThe switch is software, so the links are capped at "
        f"{plan.cap_mbps} Mb/s. The round trip and the firewall's {FIREWALL_MBPS} Mb/s "
        "are emulated."
    )


def _draw(results: list[Result], target: Path) -> None:
    """The median trial of each path, for the first cases that have the most paths."""
    most = max(len(r.trials) for r in results)
    shown = [r for r in results if len(r.trials) == most][:MAX_PLOTTED]
    with common.drawing(target, 8, 0.8 + 1.9 * len(shown)) as figure:
        panels = figure.subplots(len(shown), sharex=True, squeeze=False)[:, 0]
        for axes, result in zip(panels, shown, strict=True):
            step = _step(result)
            for path in result.trials:
                rates = result.typical(path).curve.rates(step, length_of(path, result.seconds))
                times = [(n + 0.5) * step for n in range(len(rates))]
                label = _NAMES[path] if result is shown[0] else None
                axes.plot([0, *times], [0, *rates], label=label, **_STYLES[path])
            axes.set(title=str(result.case), ylabel="Mb/s", ylim=(0, None))
        panels[-1].set(xlabel="Seconds since the first data", xlim=(0, None))
        figure.legend(loc="outside upper center", ncols=most, frameon=False)
