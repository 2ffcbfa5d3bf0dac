"""`spillway sensors list|drain|restore|report`."""

from collections.abc import Sequence

import click

from spillway.api.client import Client
from spillway.api.status import DomainStatus
from spillway.cli.common import (
    find_name,
    json_option,
    print_json,
    print_table,
    report_done,
    with_client,
)
from spillway.model.units import format_rate

_group_argument = click.argument("name", metavar="[DOMAIN/]GROUP")


@click.group()
def sensors() -> None:
    """See the sensors, and take them out of service."""


@sensors.command("list")
@click.option("--prefixes", is_flag=True, help="Also list each group's prefixes.")
@json_option
@with_client
async def list_(client: Client, prefixes: bool, as_json: bool) -> None:
    """List the sensors, with their state and their load."""
    domains = (await client.status()).domains
    if as_json:
        print_json(
            [
                {"domain": d.name, **group.model_dump(), "prefixes": d.assignment[group.name]}
                for d in domains
                for group in d.groups
            ]
        )
        return
    print_table(
        ["group", "sensor", "port", "state", "load", "dropped"],
        (
            (f"{d.name}/{g.name}", s.name, s.port, s.state, _percent(s.load), _percent(s.dropped))
            for d in domains
            for g in d.groups
            for s in g.sensors
        ),
    )
    click.echo()
    print_groups(domains, list_prefixes=prefixes)


@sensors.command()
@_group_argument
@json_option
@with_client
async def drain(client: Client, name: str, as_json: bool) -> None:
    """Move a group's prefixes to the others, until it is restored."""
    report_done(await client.drain(*await _find(client, name)), f"Drained {name}.", as_json)


@sensors.command()
@_group_argument
@json_option
@with_client
async def restore(client: Client, name: str, as_json: bool) -> None:
    """End a drain, and forget a group's failures and reports."""
    done = await client.restore(*await _find(client, name))
    report_done(done, f"Restored {name}. It fills over the next rounds.", as_json)


@sensors.command()
@click.argument("sensor")
@click.argument("load", type=float)
@click.option("--dropped", type=float, default=0.0, help="The share of packets that it lost.")
@with_client
async def report(client: Client, sensor: str, load: float, dropped: float) -> None:
    """Report a sensor's LOAD, from 0 to 1. It is then missed if it stops reporting."""
    await client.report_load(sensor, load, dropped)


def print_groups(domains: Sequence[DomainStatus], *, list_prefixes: bool = False) -> None:
    print_table(
        ["group", "state", "b/s", "capacity", "prefixes"],
        (
            (
                f"{d.name}/{g.name}",
                g.state,
                format_rate(g.rate),
                format_rate(g.capacity),
                " ".join(d.assignment[g.name]) if list_prefixes else len(d.assignment[g.name]),
            )
            for d in domains
            for g in d.groups
        ),
    )
    for domain in domains:
        for prefix in domain.oversized:
            click.echo(
                f"Warning: {prefix.prefix} alone has {format_rate(prefix.rate)}b/s, "
                f"more than {domain.name}/{prefix.group} can take."
            )


async def _find(client: Client, name: str) -> tuple[str, str]:
    known = [(d.name, g.name) for d in (await client.status()).domains for g in d.groups]
    return find_name("sensor group", name, known)


def _percent(share: float | None) -> str:
    return "" if share is None else f"{share:.1%}"
