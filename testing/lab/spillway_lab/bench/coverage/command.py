"""The command `spillway bench coverage`."""

import click

from spillway.cli.common import json_option, print_json
from spillway_lab import requirements
from spillway_lab.bench import common
from spillway_lab.bench.coverage.tools import TOOLS
from spillway_lab.bench.coverage.trial import RTT_MS, Result, measure

# A twin has a fifth of the size, but enough to pass the default threshold three times over.
_LEAST_TWIN = 30_000_000


@click.command()
@click.option(
    "--tool",
    "names",
    type=click.Choice(list(TOOLS)),
    multiple=True,
    help="Measure only this tool. Give it again for another.",
)
@click.option(
    "--size",
    type=click.IntRange(20, 10_000),
    metavar="MB",
    help="The size of each allowed transfer. It is kept in memory twice.  [default: 1000]",
)
@click.option("--quick", is_flag=True, help="Make the default size 400 MB.")
@json_option
def coverage(names: tuple[str, ...], size: int | None, quick: bool, as_json: bool) -> None:
    """Measure the share of each transfer tool's bytes that avoids the firewall.

    Each tool runs under its shipped policy and default settings, and so does a twin that the
    policy forbids.
    """
    size = size or (400 if quick else 1000)
    with common.sandboxed():
        requirements.check_machine(requirements.COVERAGE_PACKAGES)
        results = {}
        for name in dict.fromkeys(names or TOOLS):
            common.progress(name)
            results[name] = measure(TOOLS[name], size * 10**6, max(size * 10**6 // 5, _LEAST_TWIN))
    worst = min(result.share for result in results.values())
    if as_json:
        print_json(_as_json(results, worst))
    else:
        _show(results, worst, size)


def _as_json(results: dict[str, Result], worst: float) -> dict[str, object]:
    totals = ("forbidden_bypassed_bytes", "small_flows", "small_flows_seen")
    return {
        "worst_share": worst,
        **{name: sum(getattr(result, name) for result in results.values()) for name in totals},
        "emulated": {"rtt_ms": RTT_MS},
        "tools": {
            name: {"policy": TOOLS[name].policy, "twin": TOOLS[name].twin, **result._asdict()}
            for name, result in results.items()
        },
    }


def _show(results: dict[str, Result], worst: float, size: int) -> None:
    common.print_markdown(
        [
            "Tool",
            "Policy",
            "Around the firewall",
            "Twin",
            "Twin's bytes bypassed",
            "Small flows seen",
        ],
        (
            [
                name,
                TOOLS[name].policy,
                f"{result.share:.2%}",
                TOOLS[name].twin,
                result.forbidden_bypassed_bytes,
                f"{result.small_flows_seen} of {result.small_flows}",
            ]
            for name, result in results.items()
        ),
    )
    click.echo(
        f"\nThe worst share is {worst:.2%}, for transfers of {size} MB. "
        f"The round trip of {RTT_MS:g} ms is emulated."
    )
