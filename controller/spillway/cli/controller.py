"""`spillway controller`."""

import asyncio
import logging
from pathlib import Path

import click

from spillway.api.settings import ConfigError
from spillway.store import StoreError

_FILE = click.Path(path_type=Path)


@click.command()
@click.option("-c", "--config", "path", required=True, type=_FILE, help="The TOML config.")
def controller(path: Path) -> None:
    """Run the controller. SIGHUP reloads its config."""
    # os-ken and the web server take half a second to load; no other command needs them.
    from spillway import daemon
    from spillway.doors import CannotListen

    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    try:
        asyncio.run(daemon.run(path))
    except (ConfigError, StoreError) as error:
        raise click.ClickException(str(error)) from None
    except CannotListen as error:
        raise click.ClickException(f"{path}: {error}") from None
