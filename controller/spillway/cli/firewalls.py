"""`spillway firewalls list|drain|restore|resize`."""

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

_member_argument = click.argument("name", metavar="[DOMAIN/]MEMBER")


@click.group()
def firewalls() -> None:
    """See a firewall cluster's members, and take them out of service."""


@firewalls.command("list")
@json_option
@with_client
async def list_(client: Client, as_json: bool) -> None:
    """List the members, with their state and their load."""
    domains = (await client.status()).domains
    if as_json:
        print_json({d.name: d.cluster.model_dump() for d in domains if d.cluster})
    elif any(domain.cluster for domain in domains):
        print_members(domains)
    else:
        click.echo("No domain has a firewall cluster.")


@firewalls.command()
@_member_argument
@json_option
@with_client
async def drain(client: Client, name: str, as_json: bool) -> None:
    """Give a member's traffic to a standby or to the others, until it is restored."""
    report_done(await client.drain_member(*await _find(client, name)), f"Drained {name}.", as_json)


@firewalls.command()
@_member_argument
@json_option
@with_client
async def restore(client: Client, name: str, as_json: bool) -> None:
    """End a drain."""
    report_done(
        await client.restore_member(*await _find(client, name)), f"Restored {name}.", as_json
    )


@firewalls.command()
@click.argument("active", type=click.IntRange(min=1), required=False)
@click.option("--domain", help="Needed if several have a cluster.")
@json_option
@with_client
async def resize(client: Client, active: int | None, domain: str | None, as_json: bool) -> None:
    """Set how many members are ACTIVE. With no number, go back to the config's."""
    if domain is None:
        names = [each.name for each in (await client.status()).domains if each.cluster]
        if len(names) != 1:
            raise click.UsageError(f"{len(names)} domains have a cluster; name one with --domain")
        [domain] = names
    report_done(await client.resize(domain, active), f"Resized the cluster of {domain}.", as_json)


def print_members(domains: Sequence[DomainStatus]) -> None:
    clusters = {domain.name: domain.cluster for domain in domains if domain.cluster}
    print_table(
        ["member", "state", "addresses", "b/s", "ruleset", "problem"],
        (
            (
                f"{name}/{m.name}",
                m.state,
                f"{m.share:.0%}",
                format_rate(m.rate),
                "its own"
                if m.ruleset is None
                else m.ruleset[:12] + " (old)" * (m.ruleset != cluster.ruleset),
                m.problem or "",
            )
            for name, cluster in clusters.items()
            for m in cluster.members
        ),
    )
    for name, cluster in clusters.items():
        if cluster.problem:
            click.echo(f"Warning: in {name}, {cluster.problem}.")
        if cluster.need:
            way = "more" if cluster.need > 0 else "fewer"
            click.echo(f"The load of {name} calls for {abs(cluster.need)} {way} active members.")


async def _find(client: Client, name: str) -> tuple[str, str]:
    domains = (await client.status()).domains
    known = [(d.name, member.name) for d in domains if d.cluster for member in d.cluster.members]
    return find_name("member", name, known)
