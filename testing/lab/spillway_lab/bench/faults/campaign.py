"""`spillway bench faults` runs rounds of overlapping faults, and reports the harm that they did."""

import math
import random
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

import click

from spillway.cli.common import json_option, print_json
from spillway_lab.bench.common import quick_option, sandboxed
from spillway_lab.bench.faults import standby
from spillway_lab.bench.faults.checks import Harm
from spillway_lab.bench.faults.environment import fault_lab, find_libfaketime
from spillway_lab.bench.faults.kinds import KINDS, Fault, FaultContext
from spillway_lab.bench.faults.observer import Load, Observer
from spillway_lab.bench.faults.schedule import Step, faults_of, plan
from spillway_lab.bench.faults.summary import print_kinds, summary_of
from spillway_lab.processes import wait_for
from spillway_lab.requirements import LabError, find_zeek

_STEPS = "block", "bypass", "renewal", "revoke", "hold", "end"
# The pause between two steps of a round is usually near the shortest, and sometimes longer.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.03, 1.0
# The JSON lists this many findings of each harm.
_FINDINGS_LISTED = 100

DEFAULT_COUNT, MAX_COUNT = 200, 500
_LOAD = Load(blocklist=500, bypasses=100, batch=2000)
_QUICK_LOAD = Load(blocklist=200, bypasses=50, batch=500)
_QUICK = (
    *("controller", "bridge", "switch", "reload", "stall"),
    *("refused_deletes", "spare_switch", "shared_deadline"),
)


def lacking() -> set[str]:
    """Return the programs that some kinds of fault need and this machine lacks."""
    missing = set() if find_libfaketime() else {"libfaketime"}
    try:
        find_zeek()
    except LabError:
        missing.add("Zeek")
    return missing


def measure(
    rounds: Sequence[Sequence[Step]],
    load: Load,
    seed: int,
    progress: Callable[[str], None],
    *,
    topology: str,
    zeek: bool,
    source: Path | None,
) -> dict[str, Any]:
    order = [name for steps in rounds for name in faults_of(steps)]
    recoveries: dict[str, list[float]] = {name: [] for name in KINDS if name in order}
    with fault_lab(topology, zeek=zeek, source=source) as env:
        if "second_controller" in order:
            # The second controller first learns who owns the switch. It could not learn that from a
            # table that a fault has emptied.
            env.start_second()
            for switch in env.switches:
                with switch.second_target():
                    wait_for("the second controller", partial(env.second_is_connected, switch))
        observer, began, done = Observer(env, load, seed, progress), monotonic(), 0
        with observer.watching():
            observer.settle()
            for steps in rounds:
                names = faults_of(steps)
                try:
                    _run_round(steps, observer, random.Random(f"{seed}/{done}"))
                    took = observer.end_round()
                except LabError as error:
                    raise LabError(
                        f"after fault {done}, in {', '.join(names)}: {error}. "
                        f"The controller's log ends:\n{env.lab.controller.output()[-4000:]}"
                    ) from None
                for name in names:
                    recoveries[name].append(took)
                done += len(names)
                verdict = f"right after {took:.1f} s" if took < math.inf else "stayed wrong"
                progress(f"{done}/{len(order)} {', '.join(names)}: {verdict}")
    found = {harm: [f for f in observer.findings.values() if f.harm is harm] for harm in Harm}
    sizes, counts = Counter(len(faults_of(steps)) for steps in rounds), observer.counts
    return {
        "faults": len(order),
        **{harm.value: len(found[harm]) for harm in Harm},
        "overlapping_faults": len(order) - sizes[1],
        "topology": topology,
        "seed": seed,
        "seconds": round(monotonic() - began),
        "kinds": {name: summary_of("recovery", times) for name, times in recoveries.items()},
        "confirmed": {step: observer.churn.answers[step] for step in _STEPS},
        "confirmations": {name: counts[name] for name in ("checked", "excused")},
        "packets": {name: counts[name] for name in ("forbidden_sent", "allowed_passed")},
        "latest_packet_s": round(observer.latest_packet, 2),
        "most_entries": observer.most_entries,
        "bypasses_that_gave_way": observer.churn.answers["gave_way"],
        "zeek_shunts": len(observer.zeek_shunts),
        "refusals": dict(observer.churn.refusals),
        "table_readings": counts["readings"],
        "long_transfer": asdict(observer.long),
        "short_transfers": asdict(observer.short),
        "findings": [f._asdict() for each in found.values() for f in each[:_FINDINGS_LISTED]],
    }


def _run_round(steps: Sequence[Step], observer: Observer, rng: random.Random) -> None:
    active: dict[str, Fault] = {}
    with ExitStack() as cleanup:
        for number, (name, begins) in enumerate(steps):
            if number:
                time.sleep(_SHORTEST_PAUSE + _LONGEST_PAUSE * rng.random() ** 5)
            if begins:
                own = random.Random(rng.random())
                switch = own.choice(observer.env.switches)
                context = FaultContext(observer, own, switch, first=not number)
                active[name] = cleanup.enter_context(closing(KINDS[name].inject(context)))
            next(active[name], None)


def _check_checkout(_context: click.Context, _option: object, path: Path | None) -> Path | None:
    if path and not (path / "controller/spillway/__main__.py").is_file():
        raise click.BadParameter(f"{path} is no checkout of Spillway: it lacks controller/spillway")
    return path


@click.command()
@click.option(
    "--seed", type=click.IntRange(0), default=1, show_default=True, help="The random seed."
)
@click.option(
    "--count",
    type=click.IntRange(1, MAX_COUNT),
    help=f"How many faults.  [default: {DEFAULT_COUNT}, or {standby.DEFAULT_COUNT} with --standby; "
    "with --quick, each kind at least once]",
)
@click.option(
    "--kind",
    "chosen",
    type=click.Choice([*KINDS, *standby.KINDS]),
    multiple=True,
    help="Inject only this kind of fault. This may be repeated.",
)
@click.option(
    "--controller",
    "source",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    callback=_check_checkout,
    help="Test the controller of another checkout.",
)
@click.option(
    "--topology",
    type=click.Choice(["bridge", "two-switches"]),
    default="bridge",
    show_default=True,
    help="The border. With two switches, the firewall routes.",
)
@click.option(
    "--standby",
    "with_standby",
    is_flag=True,
    help="Run two controllers and etcd, and inject the faults that a takeover must survive.",
)
@quick_option
@json_option
def faults(
    seed: int,
    count: int | None,
    chosen: tuple[str, ...],
    source: Path | None,
    topology: str,
    with_standby: bool,
    quick: bool,
    as_json: bool,
) -> None:
    """Break several parts at once, under load, and check the switch's table and real packets.

    The exit status is 1 if a forbidden packet got through, a confirmation was false, a block was
    lost, a bypass was overdue, or the table stayed wrong. With --standby it is also 1 if two
    controllers both changed the switch, or a hold was lost.
    """
    progress = partial(click.echo, err=True)
    if with_standby or standby.KINDS.keys() & chosen:
        if source or topology != "bridge" or KINDS.keys() & chosen:
            raise click.UsageError(
                f"a standby goes only with a bridge, and the kinds {', '.join(standby.KINDS)}"
            )
        kinds = list(dict.fromkeys(chosen or standby.KINDS))
        standby.run(kinds, count or (len(kinds) if quick else standby.DEFAULT_COUNT), seed, as_json)
    possible = [name for name, kind in KINDS.items() if topology != "bridge" or not kind.routed]
    if impossible := [name for name in chosen if name not in possible]:
        raise click.UsageError(f"--kind {impossible[0]} needs --topology two-switches")
    usual = [name for name in possible if not quick or name in _QUICK or KINDS[name].routed]
    with sandboxed():
        missing, names = lacking(), chosen or usual
        left_out = {name: need for name in names if (need := KINDS[name].needs) in missing}
        for need in sorted(missing):
            kinds = [name for name in left_out if left_out[name] == need]
            if missed := kinds + ["Zeek's own shunts"] * (need == "Zeek"):
                progress(f"There is no {need}, so these are left out: {', '.join(missed)}.")
        if not (kinds := [name for name in dict.fromkeys(names) if name not in left_out]):
            raise click.ClickException("none of these kinds can run on this machine")
        rounds = plan(kinds, count or (None if quick else DEFAULT_COUNT), seed)
        load, zeek = _QUICK_LOAD if quick else _LOAD, "Zeek" not in missing
        result = measure(rounds, load, seed, progress, topology=topology, zeek=zeek, source=source)
    result["left_out"] = {name: f"needs {need}" for name, need in left_out.items()}
    if as_json:
        print_json(result)
    else:
        _show(result)
    sys.exit(1 if any(result[harm] for harm in Harm) else 0)


def _show(result: dict[str, Any]) -> None:
    print_kinds("recovery", result["kinds"], "never")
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
