"""`spillway controller`."""

import asyncio
from pathlib import Path

import click

from spillway.api.settings import ConfigError
from spillway.cli.common import PATH
from spillway.config.load import ConfigConflict
from spillway.interfaces.store import StoreError
from spillway.util.logs import log_option, start_logging


@click.command()
@click.option("-c", "--config", "path", required=True, type=PATH, help="The TOML config.")
@log_option
def controller(path: Path, log_format: str) -> None:
    """Run the controller. SIGHUP reloads its config."""
    # os-ken and the web server take half a second to load; no other command needs them.
    from spillway.cli import daemon

    start_logging(log_format)
    try:
        asyncio.run(daemon.run(path))
    except (ConfigError, StoreError) as error:
        raise click.ClickException(str(error)) from None
    except ConfigConflict as error:
        raise click.ClickException(f"{path}: {error}") from None
