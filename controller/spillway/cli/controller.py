"""`spillway controller` and `spillway check`: the commands that read a config."""

import asyncio
import logging
from pathlib import Path

import click

from spillway.api.settings import ConfigError
from spillway.cli.common import json_option, print_json
from spillway.config.load import load
from spillway.store import StoreError

_FILE = click.Path(path_type=Path)


@click.command()
@click.option("-c", "--config", "path", required=True, type=_FILE, help="The TOML config.")
def controller(path: Path) -> None:
    """Run the controller."""
    # os-ken and the web server take half a second to load; no other command needs them.
    from spillway import daemon

    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    try:
        asyncio.run(daemon.run(load(path)))
    except (ConfigError, StoreError) as error:
        raise click.ClickException(str(error)) from None
    except daemon.CannotListen as error:
        raise click.ClickException(f"{path}: {error}") from None


@click.command()
@click.argument("file", type=_FILE)
@json_option
def check(file: Path, as_json: bool) -> None:
    """Check a config, without touching a switch."""
    try:
        site = load(file)
    except ConfigError as error:
        if not as_json:
            raise click.ClickException(str(error)) from None
        print_json({"ok": False, "errors": str(error).splitlines()})
        raise SystemExit(1) from None
    switches = {
        name: {
            "dpid": f"{switch.dpid:016x}",
            "domains": list(site.config.domains_on(name)),
            "default_entries": site.default_entry_counts[name],
            "max_entries": switch.max_entries,
        }
        for name, switch in site.config.switches.items()
    }
    if as_json:
        print_json({"ok": True, "errors": [], "switches": switches})
        return
    click.echo(f"{file} is valid.")
    for name, facts in switches.items():
        click.echo(
            f"switch {name} ({facts['dpid']}): the default paths take up to "
            f"{facts['default_entries']} of {facts['max_entries']} entries"
        )
