"""The `spillway-bridge` command."""

import asyncio
import logging
import os
import re
import signal
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import click

from spillway.api.client import DEFAULT_URL, Client, check_url, find_token
from spillway_bridge import native, websocket
from spillway_bridge.bridge import Bridge
from spillway_bridge.dtn.reporter import Reporter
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


_url_option = click.option(
    "--url",
    envvar="SPILLWAY_URL",
    default=DEFAULT_URL,
    show_default=True,
    show_envvar=True,
    help="The controller's API.",
)
_token_option = click.option(
    "--token-file",
    type=click.Path(path_type=Path),
    help="A file with the token. Default: the token in SPILLWAY_TOKEN.",
)
_check_option = click.option(
    "--check", is_flag=True, help="Check these settings, and connect to nothing."
)


@click.group(invoke_without_command=True, subcommand_metavar="[dtn ...]")
@click.option(
    "--zeek",
    default=DEFAULT_ZEEK,
    show_default=True,
    help="Zeek's manager, as ws://HOST:PORT or broker://HOST:PORT.",
)
@_url_option
@_token_option
@_check_option
@click.pass_context
def main(context: click.Context, zeek: str, url: str, token_file: Path | None, check: bool) -> None:
    """Carry Zeek's requests for shunts to the controller, and the outcomes back."""
    if context.invoked_subcommand:
        if click.core.ParameterSource.COMMANDLINE in map(
            context.get_parameter_source, context.params
        ):
            raise click.UsageError(f"put the options after `{context.invoked_subcommand}`")
        return
    try:
        connect, settings = (
            transport_for(zeek),
            (check_url(url), find_token(token_file, os.environ)),
        )
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    if not check:
        asyncio.run(_run(lambda client: Bridge(connect, client).run(), *settings))


@main.command()
@click.option(
    "--log",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="The Globus GridFTP server's log file.",
)
@click.option(
    "--trust-clients",
    is_flag=True,
    help="Report from a log in the stdio format, in which whoever logs in can forge records.",
)
@_url_option
@_token_option
@_check_option
def dtn(log: Path, trust_clients: bool, url: str, token_file: Path | None, check: bool) -> None:
    """On a transfer node: report its encrypted control channels, from the server's log."""
    try:
        settings = check_url(url), find_token(token_file, os.environ)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    if not check:
        asyncio.run(_run(lambda client: Reporter(log, trust_clients, client).run(), *settings))


async def _run(
    job: Callable[[Client], Coroutine[Any, Any, NoReturn]], url: str, token: str
) -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    async with Client(url, token) as client:
        task = asyncio.create_task(job(client))
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        with suppress(asyncio.CancelledError):
            await task
