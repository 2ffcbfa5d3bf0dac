"""`spillway status`."""

import click

from spillway.api.client import Client
from spillway.api.messages import Action
from spillway.cli.common import json_option, print_json, print_table, with_client


@click.command()
@json_option
@with_client
async def status(client: Client, as_json: bool) -> None:
    """Show the switches, the domains and the connected clients."""
    now = await client.status()
    if as_json:
        print_json(now.model_dump(mode="json"))
        return
    print_table(
        ["switch", "dpid", "state", "entries", "foreign", "problem"],
        (
            (
                s.name,
                s.dpid,
                s.state,
                f"{s.entries}/{s.max_entries}",
                s.foreign_entries,
                s.problem or "",
            )
            for s in now.switches
        ),
    )
    for switch in now.switches:
        if switch.rival_entries:
            click.echo(
                f"Warning: {switch.rival_entries} foreign entries on {switch.name} have priority "
                "1000 or more, and can take packets from Spillway's, blocks included."
            )
    click.echo()
    print_table(
        ["domain", "switch", "early bypass", *Action],
        (
            (d.name, d.switch, "on" if d.early_bypass else "off", *(d.shunts[a] for a in Action))
            for d in now.domains
        ),
    )
    click.echo()
    print_table(
        ["domain", "sensor group", "prefixes"],
        (
            (d.name, group, " ".join(nets))
            for d in now.domains
            for group, nets in d.assignment.items()
        ),
    )
    click.echo(f"\nConnected clients: {', '.join(now.streams) or 'none'}")
