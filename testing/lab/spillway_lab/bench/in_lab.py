"""The benchmarks that need the lab. Each checks the machine, then runs again in the sandbox."""

from pathlib import Path

import click

from spillway.cli.common import json_option, print_json, print_table
from spillway_lab.bench import failover as of_failover
from spillway_lab.bench import netfilter as of_netfilter
from spillway_lab.bench import sync as of_sync
from spillway_lab.bench.common import plot_option, quick_option, sandboxed, tell


@click.command()
@quick_option
@json_option
def netfilter(quick: bool, as_json: bool) -> None:
    """Time shunts from Netfilter rules, and flood the agent with conntrack events."""
    with sandboxed():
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


@click.command()
@quick_option
@json_option
def failover(quick: bool, as_json: bool) -> None:
    """Fail, drain and add members of a firewall cluster, under live connections."""
    connections, repeats = (100, 1) if quick else (1000, 3)
    with sandboxed():
        changes = of_failover.measure(connections, repeats, tell, without_groups=not quick)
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
@quick_option
@plot_option
@json_option
def sync(quick: bool, plot: Path | None, as_json: bool) -> None:
    """Time connections' set-up, by what a firewall cluster replicates and waits for."""
    with sandboxed():
        results = of_sync.measure(of_sync.QUICK if quick else of_sync.FULL, tell)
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
