"""`spillway bench`."""

import re

import click

from spillway.cli.common import Parsed, json_option, print_json, print_table
from spillway_lab.bench import in_lab, round_time
from spillway_lab.bench.balance import SCENARIOS, summarise
from spillway_lab.bench.common import quick_option
from spillway_lab.bench.faults.command import faults
from spillway_lab.bench.rate_cli import rate
from spillway_lab.bench.reaction_cli import reaction
from spillway_lab.bench.recovery import recovery
from spillway_lab.bench.relief import relief
from spillway_lab.bench.transfer import transfer

MAX_SEEDS = 1000
# Groups, and bits of prefixes.
QUICK_ROUNDS = 32, 9


def _parse_seeds(text: str) -> range:
    parts = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", text)
    seeds = range(int(parts[1]), int(parts[2] or parts[1]) + 1) if parts else range(0)
    if not 0 < len(seeds) <= MAX_SEEDS:
        raise ValueError(f"expected one seed, or a range of up to {MAX_SEEDS} such as 1-11")
    return seeds


@click.group(
    commands=[
        *(reaction, transfer, rate, relief, faults, recovery),
        *(in_lab.netfilter, in_lab.failover, in_lab.sync),
    ]
)
def bench() -> None:
    """Measure Spillway on this machine."""


@bench.command()
@click.option(
    "--seeds",
    type=Parsed("a-b", _parse_seeds),
    metavar="A-B",
    help="[default: 1-11, or 1 with --quick]",
)
@quick_option
@json_option
def balance(seeds: range | None, quick: bool, as_json: bool) -> None:
    """Run the balancer on a simulated campus, once for each seed."""
    seeds = seeds or _parse_seeds("1" if quick else "1-11")
    results = {name: summarise(name, seeds) for name in SCENARIOS}
    timing = round_time.measure(seeds[0], *QUICK_ROUNDS if quick else ())
    if as_json:
        print_json(
            {name: each._asdict() for name, each in results.items()} | {"round": timing._asdict()}
        )
        return
    print_table(
        ["scenario", "max/mean", "worst", "rounds", "moved", "worst", "fixed split", "worst"],
        (
            (
                name,
                f"{r.median_imbalance:.3f}",
                f"{r.worst_imbalance:.3f}",
                f"{r.median_rounds:g}",
                f"{r.median_moved:.1%}",
                f"{r.worst_moved:.1%}",
                f"{r.fixed_median_imbalance:.3f}",
                f"{r.fixed_worst_imbalance:.3f}",
            )
            for name, r in results.items()
        ),
    )
    click.echo(f"\nMedians of {len(seeds)} seeds, each beside its worst.")
    click.echo(
        f"\nProcessor time with {timing.groups} groups and {timing.prefixes} prefixes:\n"
        f"  a round: median {timing.median_ms:.0f} ms, worst {timing.worst_ms:.0f} ms\n"
        f"  the {timing.changing_rounds} that changed the table: median "
        f"{timing.changing_median_ms:.0f} ms, for {timing.changing_median_entries:g} entries\n"
        f"  a reading of the table, between rounds: {timing.table_reading_ms:.0f} ms"
    )
