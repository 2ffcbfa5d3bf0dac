"""`spillway shunts list|add|remove`; `history` has a file of its own."""

import re
import secrets
import time
from typing import Literal

import click
from rich.filesize import decimal

from spillway.api.client import Client
from spillway.api.messages import Action, Flow, Prefix, ShuntRequest, ShuntView
from spillway.api.values import (
    format_duration,
    parse_address,
    parse_duration,
    parse_network,
    printable,
)
from spillway.cli.common import ACTION, Parsed, json_option, print_json, print_table, with_client
from spillway.cli.history import history
from spillway.model.shunt import End
from spillway.model.units import format_rate

_DURATION = Parsed("duration", parse_duration)


@click.group(commands=[history])
def shunts() -> None:
    """List, add and remove shunts, and look up past ones."""


@shunts.command("list")
@click.option("--action", type=ACTION, help="Only this action.")
@click.option("--domain", default="", help="Only this domain.")
@click.option("--client", "owner", default="", help="Only this client's.")
@json_option
@with_client
async def list_(client: Client, action: str | None, domain: str, owner: str, as_json: bool) -> None:
    """List the live shunts."""
    found = await client.shunts(action=action or "", domain=domain, client=owner)
    if as_json:
        print_json([shunt.model_dump(mode="json") for shunt in found])
    elif not found:
        click.echo("No shunts.")
    else:
        headings = ["id", "domain", "action", "match", "left", "b/s", "out", "in", "policy"]
        print_table([*headings, "path or note"], map(_row, found))
        for switch in (await client.status()).switches:
            if switch.state not in ("ready", "degraded"):
                doubt = f"switch {switch.name} is {switch.state}, and may not hold its shunts"
                click.echo(f"Warning: {doubt}.")


@shunts.command()
@click.argument("action", type=ACTION)
@click.argument("first")
@click.argument("second", required=False)
@click.option("--proto", type=click.Choice(["tcp", "udp"]), help="Default: tcp, but see above.")
@click.option("--for", "lifetime", type=_DURATION, help="How long it lasts.  [default: 1h]")
@click.option("--permanent", is_flag=True, help="A block that never ends.")
@click.option("--wide", is_flag=True, help="A block meant to cut off much of the site or Internet.")
@click.option(
    "--idle", type=_DURATION, help="End it when idle this long.  [default: 5m; blocks never]"
)
@click.option("--mirror", is_flag=True, help="Keep copying a bypass to the sensors.")
@click.option("--domain", help="Needed where the addresses do not tell.")
@click.option("--id", "shunt_id", help="Makes a retry harmless.  [default: random]")
@click.option("--note", default="", help="An owner, a ticket, a reason.")
@json_option
@with_client
async def add(
    client: Client,
    action: str,
    first: str,
    second: str | None,
    proto: Literal["tcp", "udp"] | None,
    lifetime: float | None,
    permanent: bool,
    wide: bool,
    idle: float | None,
    mirror: bool,
    domain: str | None,
    shunt_id: str | None,
    note: str,
    as_json: bool,
) -> None:
    """Add a shunt between two ends, or block an address or a prefix.

    An end is HOST or HOST:PORT; a port that is left out is open. A block with no port and no
    --proto covers every protocol.

    \b
      spillway shunts add bypass 192.0.2.10:41000 198.51.100.20:50000 --for 2h
      spillway shunts add whitelist 2001:db8:1::10 [2001:db8:2::20]:443
      spillway shunts add block 203.0.113.0/24 --permanent
    """
    request = ShuntRequest(
        action=Action(action),
        match=_match(Action(action), first, second, proto),
        domain=domain,
        lifetime=lifetime,
        permanent=permanent,
        wide=wide,
        idle_timeout=idle,
        mirror=mirror,
        note=note,
    )
    outcome = await client.request(shunt_id or secrets.token_hex(5), request)
    if as_json:
        print_json(outcome.model_dump(mode="json"))
    elif shunt := outcome.shunt:
        name = f"{shunt.client}/{shunt.id}"
        click.echo(f"Installed {name}: {shunt.action} {shunt.match}, left: {_left(shunt)}")
        if outcome.reason:
            click.echo(f"It is installed {outcome.reason}.")


@shunts.command()
@click.argument("name", metavar="[CLIENT/]ID")
@click.option("--reason", default="", help="Recorded, and told to the shunt's client.")
@json_option
@with_client
async def remove(client: Client, name: str, reason: str, as_json: bool) -> None:
    """Revoke a shunt. Another client's does not come back; see `spillway hold list`."""
    owner, _, shunt_id = name.rpartition("/")
    if not shunt_id:
        raise click.BadParameter("expected an id, as `spillway shunts list` shows it")
    if not owner:
        owners = [shunt.client for shunt in await client.shunts(id=shunt_id)]
        if len(owners) > 1:
            names = ", ".join(f"{each}/{shunt_id}" for each in owners)
            raise click.ClickException(f"several clients use this id; name one of {names}")
        owner = owners[0] if owners else ""
    # The API accepts a revoke of an unknown id, which would hide a typing mistake.
    before = await client.get(shunt_id, client=owner)
    outcome = await client.revoke(shunt_id, client=owner, reason=reason)
    if as_json:
        print_json(outcome.model_dump(mode="json"))
    elif before.status == "ended":
        click.echo(printable(f"{name} had already ended: {outcome.reason}"))
    elif shunt := outcome.shunt:
        click.echo(f"Removed {name}: {decimal(shunt.bytes_out)} out, {decimal(shunt.bytes_in)} in")
    if outcome.warning:
        click.echo(f"Warning: {outcome.warning}.", err=True)
    if not outcome.confirmed:
        raise click.ClickException(
            "this has not reached the switch or the store yet; see `spillway status` and the log"
        )


def _match(
    action: Action, first: str, second: str | None, proto: Literal["tcp", "udp"] | None
) -> Flow | Prefix:
    if second is None:
        if proto is not None:
            raise click.UsageError(
                "--proto needs two ends; an address is blocked for every protocol"
            )
        return Prefix(prefix=Parsed("prefix", parse_network)(first))
    orig, resp = (Parsed("end", parse_end)(text) for text in (first, second))
    if action is not Action.BLOCK or orig.port is not None or resp.port is not None:
        proto = proto or "tcp"
    return Flow(proto=proto, orig_h=orig.host, orig_p=orig.port, resp_h=resp.host, resp_p=resp.port)


def parse_end(text: str) -> End:
    parts = re.fullmatch(r"(?:\[(.+)\]|([0-9.]+))(?::([0-9]+|\*))?", text)
    if parts is None:
        return End(parse_address(text), None)
    port = None if parts[3] in (None, "*") else int(parts[3])
    if port is not None and port > 65535:
        raise ValueError("a port is at most 65535")
    return End(parse_address(parts[1] or parts[2]), port)


def _left(shunt: ShuntView) -> str:
    return "no end" if shunt.deadline is None else format_duration(shunt.deadline - time.time())


def _row(shunt: ShuntView) -> tuple[object, ...]:
    return (
        f"{shunt.client}/{shunt.id}",
        shunt.domain,
        f"{shunt.action}{'+mirror' * shunt.mirror}",
        shunt.match,
        _left(shunt),
        "-" if shunt.rate is None else format_rate(shunt.rate),
        decimal(shunt.bytes_out),
        decimal(shunt.bytes_in),
        shunt.policy,
        shunt.path or shunt.note,
    )
