"""`spillway check`."""

from pathlib import Path

import click

from spillway.api.settings import ConfigError
from spillway.cli.common import json_option, print_json
from spillway.config.load import load


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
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
