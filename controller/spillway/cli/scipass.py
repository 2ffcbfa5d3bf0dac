"""`spillway import`: a config from a SciPass site's."""

import os
from contextlib import ExitStack
from pathlib import Path

import click

from spillway.api.client import new_token, read_token
from spillway.api.settings import ConfigError
from spillway.api.values import IPNetwork, parse_network, printable
from spillway.cli.common import PATH, Parsed, fail_with, json_option, print_json
from spillway.cli.files import create
from spillway.inspect.needs import load_site
from spillway.scipass.importer import convert

_TOKEN_FILE = "admin.token"


@click.command("import")
@click.argument("file", type=PATH)
@click.option(
    "-o",
    "--output",
    type=PATH,
    help=f"Write the config to this new file, with the operator's {_TOKEN_FILE} beside it.",
)
@click.option(
    "--open-to",
    multiple=True,
    type=Parsed("prefix", parse_network),
    help="Turn the /scipass routes on, and serve these sources without a token. Repeatable.",
)
@json_option
def import_site(
    file: Path, output: Path | None, open_to: tuple[IPNetwork, ...], as_json: bool
) -> None:
    """Turn a SciPass.xml into a config, and list what it cannot carry over."""
    try:
        secret = _token_beside(output) if output else ""
        toml, notes = convert(file, open_to, secret)
        if output:
            notes.append(printable(_write(output, toml, secret)))
    except ConfigError as error:
        fail_with(error, as_json)
    if as_json:
        print_json({"ok": True, "errors": [], "notes": notes, "config": toml})
        return
    for note in notes:
        click.echo(f"note: {note}", err=True)
    # As bytes: TOML is UTF-8, whatever the locale.
    click.echo(printable(f"Wrote {output}.") if output else toml.rstrip().encode())


def _token_beside(path: Path) -> str:
    token = path.parent / _TOKEN_FILE
    try:
        return read_token(token) if os.path.lexists(token) else new_token()
    except ValueError as error:
        raise ConfigError(path, str(error)) from None


def _write(path: Path, toml: str, secret: str) -> str:
    """Leave a config that loads, or nothing. Say what became of the token."""
    token = path.parent / _TOKEN_FILE
    with ExitStack() as undo:
        create(path, toml, 0o644, undo)
        if os.path.lexists(token):
            note = f"the operator's token is the one that {token} already holds"
        else:
            note = f"the operator's token is in {token}"
            create(token, secret + "\n", 0o600, undo)
        load_site(path)
        undo.pop_all()
    return note
