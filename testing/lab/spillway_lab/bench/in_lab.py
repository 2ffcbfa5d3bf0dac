"""The benchmarks that need the lab. Each checks the machine, then runs again in the sandbox."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import click

from spillway.cli.common import json_option, print_json
from spillway_lab.bench import netfilter as of_netfilter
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
