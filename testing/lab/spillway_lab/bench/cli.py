"""The `spillway bench` command. Each benchmark has a module of its own."""

import click

from spillway_lab.bench.balance import balance
from spillway_lab.bench.coverage.command import coverage
from spillway_lab.bench.failover import failover
from spillway_lab.bench.faults.campaign import faults
from spillway_lab.bench.filter import filter_
from spillway_lab.bench.netfilter import netfilter
from spillway_lab.bench.rate import rate
from spillway_lab.bench.reaction import reaction
from spillway_lab.bench.recovery import recovery
from spillway_lab.bench.relief import relief
from spillway_lab.bench.sync import sync
from spillway_lab.bench.transfer import transfer


@click.group(
    commands=[
        reaction,
        transfer,
        rate,
        relief,
        coverage,
        filter_,
        faults,
        recovery,
        netfilter,
        failover,
        sync,
        balance,
    ]
)
def bench() -> None:
    """Measure Spillway on this machine."""
