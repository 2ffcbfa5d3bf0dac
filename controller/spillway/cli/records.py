"""What `spillway why` and `spillway report` share: finding the logs, and reading a span."""

import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

import click
from rich.console import Console
from rich.text import Text

from spillway.api.client import Client
from spillway.api.values import printable
from spillway.cli.common import format_time
from spillway.explain.records import Records, TooManyRows, default_since, gather
from spillway.explain.zeek_logs import ZeekLogs
from spillway.explain.zeekctl import ZeekError, find_installation

NO_TOKEN = "The controller was not read, since there is no token. Set SPILLWAY_TOKEN_FILE."

logs_option = click.option(
    "--logs",
    "places",
    type=click.Path(exists=True, path_type=Path),
    multiple=True,
    envvar="SPILLWAY_LOGS",
    show_envvar=True,
    help="A folder of Zeek's logs, or one log. Repeat it for more.  [default: zeekctl's LogDir]",
)


@asynccontextmanager
async def read_records(
    client: Client | None, places: Sequence[Path], since: float | None, until: float | None
) -> AsyncIterator[Records]:
    """Read a span. Until the block ends, a terminal shows which file is being read."""
    until = min(time.time(), until or time.time())
    if since is not None and since >= until:
        raise click.UsageError(f"the span begins at {format_time(since)}, and so has no past")
    try:
        places = places or [find_installation().log_dir]
        missing = f"there is no log of Spillway in {', '.join(map(str, places))}"
    except ZeekError as error:
        missing = str(error)
    with Console(stderr=True).status("Finding the logs") as progress:
        logs = ZeekLogs(places, lambda path: progress.update(Text(printable(f"Reading {path}"))))
        has_logs = logs.has("spillway") or logs.has("spillway_status")
        try:
            start = default_since(logs, until) if since is None else since
            records = await gather(logs, client, start, until)
        except TooManyRows as error:
            raise click.ClickException(str(error)) from None
        if not has_logs:
            records.notes.append(f"Zeek's logs were not read: {missing}. Give --logs.")
        if client is None:
            records.notes.append(NO_TOKEN)
        if not has_logs and not logs.has("conn") and records.controller is None:
            raise click.ClickException("\n".join(map(printable, records.all_notes())))
        yield records
