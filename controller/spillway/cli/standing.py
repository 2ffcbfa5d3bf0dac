"""The standing bypasses, as `spillway status` shows them."""

from collections.abc import Sequence

import click
from rich.filesize import decimal

from spillway.api.status import DomainStatus
from spillway.cli.common import print_table
from spillway.model.units import format_rate


def print_standing(domains: Sequence[DomainStatus]) -> None:
    rows = [
        (
            f"{domain.name}/{each.name}",
            each.host,
            f"{each.proto} {each.ports}",
            each.side,
            each.entries,
            decimal(each.bytes_out + each.bytes_in),
            f"{format_rate(each.rate)}b/s",
            f"suspended: {each.suspended}" if each.suspended else each.problem or "in force",
        )
        for domain in domains
        for each in domain.standing_bypasses
    ]
    if rows:
        click.echo()
        print_table(
            ["standing bypass", "host", "ports", "side", "entries", "bytes", "rate", "state"], rows
        )
