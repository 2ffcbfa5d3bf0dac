"""`spillway bench faults`."""

import sys
from functools import partial
from pathlib import Path
from typing import Any

import click

from spillway.cli.common import json_option, print_json
from spillway_lab.bench.common import print_markdown, quick_option, sandboxed
from spillway_lab.bench.faults import campaign
from spillway_lab.bench.faults.judge import Harm
from spillway_lab.bench.faults.kinds import KINDS
from spillway_lab.bench.faults.referee import Load
from spillway_lab.bench.faults.schedule import plan

DEFAULT_COUNT, MAX_COUNT = 200, 500
_LOAD = Load(blocklist=500, bypasses=100, crowd=2000)
_QUICK_LOAD = Load(blocklist=200, bypasses=50, crowd=500)
_QUICK = "controller bridge switch reload stall refused_deletes spare_switch shared_deadline"


def _check_checkout(_context: click.Context, _option: object, path: Path | None) -> Path | None:
    if path and not (path / "controller/spillway/__main__.py").is_file():
        raise click.BadParameter(f"{path} is no checkout of Spillway: it lacks controller/spillway")
    return path


@click.command()
@click.option("--seed", type=click.IntRange(0), default=1, show_default=True)
@click.option(
    "--count",
    type=click.IntRange(1, MAX_COUNT),
    help=f"How many faults.  [default: {DEFAULT_COUNT}; with --quick, each kind at least once]",
)
@click.option(
    "--kind",
    "chosen",
    type=click.Choice(list(KINDS)),
    multiple=True,
    help="Only this kind. May be repeated.",
)
@click.option(
    "--controller",
    "source",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    callback=_check_checkout,
    help="Judge the controller of another checkout.",
)
@quick_option
@json_option
def faults(
    seed: int,
    count: int | None,
    chosen: tuple[str, ...],
    source: Path | None,
    quick: bool,
    as_json: bool,
) -> None:
    """Break several parts at once, under load, and judge by the switch's table and real packets.

    The exit status is 1 if a forbidden packet got through, a confirmation was false, a block was
    lost, a bypass was overdue, or the table stayed wrong.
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
        rounds = plan(kinds, count or (None if quick else DEFAULT_COUNT), seed)
        load, zeek = _QUICK_LOAD if quick else _LOAD, "Zeek" not in lacking
        result = campaign.measure(rounds, load, seed, tell, zeek=zeek, source=source)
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
        "\n{faults} faults, {overlapping_faults} of them beside another, in {seconds} s with seed "
        "{seed} and up to {most_entries} entries:\n"
        "{forbidden_packets} forbidden packets, {false_confirmations} false confirmations, "
        "{lost_blocks} lost blocks, {overdue_bypasses} overdue bypasses, "
        "{table_mismatches} table mismatches.\n"
        "Sent: {packets[forbidden_sent]} forbidden packets. {packets[allowed_passed]} allowed ones "
        "took a bypass, at most {latest_packet_s} s after its deadline.\n"
        "Confirmed: {confirmed[block]} blocks, {confirmed[bypass]} bypasses, {confirmed[renewal]} "
        "renewals, {confirmed[revoke]} revokes, {confirmed[hold]} ends by holds, {confirmed[end]} "
        "other ends, and {zeek_shunts} of Zeek's own shunts.\n"
        "The table was compared with {confirmations[checked]} confirmations. "
        "{confirmations[excused]} more were overtaken by a fault or a deadline.\n"
        "The long transfer broke {long_transfer[broken]} times, and paused for at most "
        "{long_transfer[longest_pause_s]} s.\n"
        "Short transfers: {short_transfers[completed]} whole, {short_transfers[broken]} broken, "
        "{short_transfers[corrupt]} corrupt.".format(**result)
    )
