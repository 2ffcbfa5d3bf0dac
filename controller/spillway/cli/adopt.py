"""`spillway adopt`."""

import asyncio
import time

import click

from spillway.api.client import Client
from spillway.api.values import printable
from spillway.cli.common import json_option, print_json, with_client

_PATIENCE = 30.0


@click.command()
@click.argument("switch")
@json_option
@with_client
async def adopt(client: Client, switch: str, as_json: bool) -> None:
    """Settle a disputed switch: the connected device is SWITCH, and this is its controller.

    Use it after a switch has been replaced, or a controller moved. The table becomes this
    controller's, so the entries of blocks that are not in its store are deleted.
    """
    status, deadline = await client.adopt(switch), time.monotonic() + _PATIENCE
    while status.state == "reconciling" and time.monotonic() < deadline:
        await asyncio.sleep(0.1)
        status = next((s for s in (await client.status()).switches if s.name == switch), status)
    if as_json:
        print_json(status.model_dump(mode="json"))
    else:
        problem = f": {status.problem}" if status.problem else "."
        click.echo(printable(f"Switch {switch} is adopted, and is {status.state}{problem}"))
