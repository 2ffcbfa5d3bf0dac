"""`spillway bench faults`."""

import sys
from functools import partial
from typing import Any

import click

from spillway.cli.common import json_option, print_json
from spillway_lab.bench.common import print_markdown, quick_option, sandboxed
from spillway_lab.bench.faults import campaign
from spillway_lab.bench.faults.judge import Harm
from spillway_lab.bench.faults.kinds import KINDS

DEFAULT_COUNT, MAX_COUNT = 200, 500
# The seconds for which a part may stay away.
_LONGEST, _LONGEST_IF_QUICK = 6.0, 1.0
# One of each family. The kinds that restart the controller stand for those that do not.
_QUICK = "bridge zeek switch poor_switch stall full_table altered full_disk_restart clock_back"


@click.command()
@click.option("--seed", type=click.IntRange(0), default=1, show_default=True)
@click.option(
    "--count",
    type=click.IntRange(1, MAX_COUNT),
    help=f"How many faults.  [default: {DEFAULT_COUNT}; with --quick, one of each kind]",
)
@click.option(
    "--kind",
    "chosen",
    type=click.Choice(list(KINDS)),
    multiple=True,
    help="Only this kind. May be repeated.",
)
@quick_option
@json_option
def faults(
    seed: int, count: int | None, chosen: tuple[str, ...], quick: bool, as_json: bool
) -> None:
    """Break each part at random, under load, and check the switch's table after every fault.

    The exit status is 1 if a block was lost, a bypass was overdue, or the table stayed wrong.
    """
    tell = partial(click.echo, err=True)
    with sandboxed():
        lacking, names = campaign.lacking(), chosen or (_QUICK.split() if quick else KINDS)
        left_out = {name: need for name in names if (need := KINDS[name].needs) in lacking}
        for need in sorted(lacking):
            kinds = [name for name in left_out if left_out[name] == need]
            if missed := kinds + ["Zeek's own shunts"] * (need == "Zeek"):
                tell(f"There is no {need}, so these are left out: {', '.join(missed)}.")
        if not (kinds := [name for name in dict.fromkeys(names) if name not in left_out]):
            raise click.ClickException("none of these kinds can run on this machine")
        order = campaign.plan(kinds, count or (len(kinds) if quick else DEFAULT_COUNT), seed)
        longest = _LONGEST_IF_QUICK if quick else _LONGEST
        result = campaign.measure(order, seed, longest, tell, zeek="Zeek" not in lacking)
    result["left_out"] = {name: f"needs {need}" for name, need in left_out.items()}
    if as_json:
        print_json(result)
    else:
        _show(result)
    sys.exit(1 if any(result[harm] for harm in Harm) else 0)


def _show(result: dict[str, Any]) -> None:
    print_markdown(
        ["Fault", "Times", "Median recovery", "Worst"],
        (
            (name, faults, *("never" if s is None else f"{s:.1f} s" for s in seconds))
            for name, summary in result["kinds"].items()
            for faults, *seconds in [summary.values()]
        ),
    )
    click.echo(
        "\n{faults} faults in {seconds} s, with seed {seed}: {lost_blocks} lost blocks, "
        "{overdue_bypasses} overdue bypasses, {table_mismatches} table mismatches.\n"
        "Confirmed meanwhile: {confirmed[block]} blocks, {confirmed[bypass]} bypasses, "
        "{confirmed[renewal]} renewals, {confirmed[revoke]} revokes, and {zeek_shunts} of "
        "Zeek's own shunts.\n"
        "The long transfer broke {long_transfer[broken]} times, and paused for at most "
        "{long_transfer[longest_pause_s]} s.\n"
        "Short transfers: {short_transfers[completed]} whole, {short_transfers[broken]} broken, "
        "{short_transfers[corrupt]} corrupt.".format(**result)
    )
