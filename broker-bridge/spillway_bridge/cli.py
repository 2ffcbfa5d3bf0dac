"""The `spillway-bridge` command."""

import asyncio
import logging
import os
import re
import signal
from contextlib import suppress
from functools import partial
from pathlib import Path

import click

from spillway.api.client import DEFAULT_URL, Client, check_url, find_token
from spillway_bridge import native, websocket
from spillway_bridge.bridge import Bridge
from spillway_bridge.transport import Connect

DEFAULT_ZEEK = "ws://127.0.0.1:27750"


def transport_for(url: str) -> Connect:
    parts = re.fullmatch(r"(ws|broker)://(\[[0-9a-fA-F:]+\]|[\w.-]+):([0-9]{1,5})/?", url)
    if parts is None or not 0 < int(parts[3]) < 65536:
        raise ValueError(
            f"--zeek: expected a URL such as {DEFAULT_ZEEK} or broker://127.0.0.1:27761"
        )
    if parts[1] == "broker":
        return partial(native.connect, native.load_bindings(), parts[2].strip("[]"), int(parts[3]))
    return partial(websocket.connect, url.rstrip("/"))


@click.command()
@click.option(
    "--zeek",
    default=DEFAULT_ZEEK,
    show_default=True,
    help="Zeek's manager, as ws://HOST:PORT or broker://HOST:PORT.",
)
@click.option(
    "--url",
    envvar="SPILLWAY_URL",
    default=DEFAULT_URL,
    show_default=True,
    show_envvar=True,
    help="The controller's API.",
)
@click.option(
    "--token-file",
    type=click.Path(path_type=Path),
    help="A file with the token. Default: the token in SPILLWAY_TOKEN.",
)
@click.option("--check", is_flag=True, help="Check these settings, and connect to nothing.")
def main(zeek: str, url: str, token_file: Path | None, check: bool) -> None:
    """Carry Zeek's requests for shunts to the controller, and the outcomes back."""
    try:
        settings = transport_for(zeek), check_url(url), find_token(token_file, os.environ)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    if check:
        return
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    asyncio.run(_run(*settings))


async def _run(connect_zeek: Connect, url: str, token: str) -> None:
    async with Client(url, token) as client:
        bridge = asyncio.create_task(Bridge(connect_zeek, client).run())
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, bridge.cancel)
        with suppress(asyncio.CancelledError):
            await bridge
