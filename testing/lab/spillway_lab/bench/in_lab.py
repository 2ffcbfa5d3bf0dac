"""The benchmarks that need the lab. Each checks the machine, then runs again in the sandbox."""

import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from spillway.cli.common import json_option, print_json, print_table
from spillway_lab.bench import failover as of_failover
from spillway_lab.bench import netfilter as of_netfilter
from spillway_lab.bench import sync as of_sync
from spillway_lab.cli import enter, inside, plain_errors

_quick_option = click.option("--quick", is_flag=True, help="A short run, to see that it works.")


@contextmanager
def _sandboxed() -> Iterator[None]:
    with plain_errors():
        if click.get_current_context().find_root().command is not inside:
            enter(*sys.argv[1:])
        yield


@click.command()
@_quick_option
@json_option
def netfilter(quick: bool, as_json: bool) -> None:
    """Time shunts from Netfilter rules, and flood the agent with conntrack events."""
    with _sandboxed():
        result = of_netfilter.measure(*(50, 0.5) if quick else (500, 4.0))
    if as_json:
        print_json(result)
        return
    click.echo(
        "From SYN to confirmed shunt: median {p50_ms} ms, p99 {p99_ms} ms, "
        "over {connections} connections with no WAN delay\n"
        "Conntrack events followed: {events_per_s:,} a second, of {offered_per_s:,} offered\n"
        "Marked connections missed: {missed} of {marked}, with {overflows} overflows".format(
            **result
        )
    )


def _tell(step: str) -> None:
    click.echo(f"Measuring: {step}", err=True)


@click.command()
@_quick_option
@json_option
def failover(quick: bool, as_json: bool) -> None:
    """Fail, drain and add members of a firewall cluster, under live connections."""
    connections, repeats = (100, 1) if quick else (1000, 3)
    with _sandboxed():
        changes = of_failover.measure(connections, repeats, _tell)
    link, control = changes["link"], changes["control"]
    if as_json:
        headline = {
            "survived": link.survived,
            "gap_ms": link.gap_ms,
            "control_survived": control.survived,
        }
        each = {name: summary._asdict() for name, summary in changes.items()}
        print_json({"connections": connections, **headline, "repeats": repeats, "changes": each})
        return
    print_table(
        ["change", "survived", "of those moved", "longest gap", "median", "bulk transfer"],
        (
            (
                name.replace("_", " "),
                f"{c.survived}/{connections}",
                f"{c.moved_survived}/{c.moved}",
                f"{c.gap_ms} ms",
                f"{c.median_gap_ms} ms",
                "whole" if c.bulk_whole else "broken",
            )
            for name, c in changes.items()
        ),
    )
    click.echo(
        f"\nThe worst of {repeats} trials each. The control cuts a link at level none, once."
    )


@click.command()
@_quick_option
@click.option(
    "--plot", type=click.Path(dir_okay=False, path_type=Path), help="Draw a PNG or an SVG."
)
@json_option
def sync(quick: bool, plot: Path | None, as_json: bool) -> None:
    """Time connections' set-up, by what a firewall cluster replicates and waits for."""
    if plot and (plot.suffix not in (".png", ".svg") or not plot.parent.is_dir()):
        raise click.BadParameter(
            "name a .png or .svg file in a folder that exists", param_hint="--plot"
        )
    if plot and importlib.util.find_spec("matplotlib") is None:
        raise click.ClickException("--plot needs another package: pip install matplotlib")
    with _sandboxed():
        results = of_sync.measure(of_sync.QUICK if quick else of_sync.FULL, _tell)
    if plot:
        of_sync.plot(results, plot)
    bases = {(r.members, r.concurrent): r.mean_ms for r in results if r.level == "none"}
    added = {r: round(r.mean_ms / bases[r.members, r.concurrent] - 1, 3) for r in results}
    if as_json:
        print_json({"results": [r._asdict() | {"added": added[r]} for r in results]})
        return
    print_table(
        [
            "members",
            "at a time",
            "level",
            "hold",
            "set-up",
            "added",
            "conntrackd",
            "agents",
            "switch",
        ],
        (
            (
                *r[:4],
                f"{r.mean_ms:.2f} ± {r.ci95_ms:.2f} ms",
                f"{added[r]:+.0%}",
                *(f"{us} µs" for us in r[6:]),
            )
            for r in sorted(results, key=lambda r: r[:2])
        ),
    )
    click.echo("\nMeans with 95% intervals, and processor time for each connection.")
