"""`spillway status`."""

import click
from rich.filesize import decimal

from spillway.api.client import Client
from spillway.api.messages import Action
from spillway.api.status import Fault, PathRates
from spillway.api.values import printable
from spillway.cli.common import json_option, print_json, print_table, with_client
from spillway.cli.firewalls import print_members
from spillway.cli.hold import print_holds
from spillway.cli.sensors import print_groups
from spillway.cli.standing import print_standing
from spillway.cli.times import format_time
from spillway.model.units import format_rate

_PATHS = [name for name in PathRates.model_fields if name != "groups"]


@click.command()
@json_option
@with_client
async def status(client: Client, as_json: bool) -> None:
    """Show the switches, the domains and the connected clients."""
    now = await client.status()
    if as_json:
        print_json(now.model_dump(mode="json"))
        return
    if now.store_problem:
        click.echo(f"FAULT: the store cannot be written: {printable(now.store_problem)}.")
    for fault in now.faults:
        click.echo(f"FAULT: {printable(_describe(fault))}")
    if now.reload_problem:
        click.echo("Warning: the last reload failed, and the old config is still in force:")
        click.echo("".join(f"  {printable(line)}\n" for line in now.reload_problem.splitlines()))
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
        if switch.lost:
            click.echo(f"{switch.name} speaks OpenFlow {switch.openflow}, and goes without:")
            click.echo("\n".join(f"  {loss}" for loss in switch.lost))
    click.echo()
    print_table(
        ["domain", "switch", "mode", "early bypass", *Action, "outside", "problem"],
        (
            (
                d.name,
                d.switch,
                d.mode,
                "on" if d.early_bypass else "off",
                *(d.shunts[action] for action in Action),
                decimal(d.outside_bytes),
                d.problem or "",
            )
            for d in now.domains
        ),
    )
    for domain in now.domains:
        if domain.observe_only:
            click.echo(
                f"OBSERVE-ONLY: no shunt is installed in {domain.name}. "
                "`spillway shunts history` shows those that would be."
            )
        if domain.return_warning:
            click.echo(f"Warning: in {domain.name}, {domain.return_warning}.")
    print_standing(now.domains)
    if now.holds:
        click.echo()
        print_holds(now.holds)
    click.echo()
    print_table(
        ["b/s", *_PATHS],
        (
            (d.name, *(format_rate(getattr(d.rates, p)) if d.rates else "?" for p in _PATHS))
            for d in now.domains
        ),
    )
    click.echo()
    print_groups(now.domains)
    if any(domain.cluster for domain in now.domains):
        click.echo()
        print_members(now.domains)
    click.echo(f"\nConnected clients: {', '.join(now.streams) or 'none'}")


def _describe(fault: Fault) -> str:
    where = f" of {fault.domain}" if fault.domain else ""
    times = "once, at" if fault.failures == 1 else f"{fault.failures} times since"
    then = "It is being started again" if fault.retried else "Its work may be undone"
    return (
        f"background task {fault.name}{where} has failed {times} {format_time(fault.since)}: "
        f"{fault.error}. {then}; the log has details."
    )
