"""The commands that write a config or a token: `init`, `token` and `import`."""

import os
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from spillway.api.settings import ConfigError
from spillway.api.tokens import new_token, read_token, token_digest
from spillway.api.values import IPNetwork, parse_network, printable
from spillway.cli.border_options import border_options, read_border
from spillway.cli.common import (
    PATH,
    Parsed,
    fail_with,
    json_option,
    print_json,
)
from spillway.config.generate.certificates import CertificateError
from spillway.config.generate.new_files import PRIVATE, PUBLIC, all_or_nothing
from spillway.config.generate.site import Written, write_site
from spillway.inspect import needs
from spillway.scipass.importer import convert


@click.command()
@click.argument("folder", type=PATH, default=".")
@border_options
@click.option(
    "--store",
    type=click.Path(path_type=Path, dir_okay=False),
    help="The store's file. Default: in FOLDER, or in /var/lib/spillway for a border in /etc.",
)
@json_option
def init(folder: Path, store: Path | None, as_json: bool, **options: Any) -> None:
    """Write a site's config, tokens and systemd units into FOLDER. Nothing is overwritten.

    Describe the border with options, or give none at a terminal and answer the questions. The
    config is checked, and starts in observe-only mode. An --address beyond loopback gets TLS, from
    a new CA. With no description, this writes only an example config and its tokens.
    """
    if folder.suffix == ".toml" and not folder.exists():
        raise click.UsageError(printable(f"name the config's folder, such as {folder.parent}"))
    for path in filter(None, (folder, store)):
        if not str(path.absolute()).isprintable():
            raise click.UsageError(printable(f"{path.absolute()}: use only printable characters"))
    # A folder that is in use is refused before the user has answered any question.
    may_ask = bool(sys.stdin and sys.stdin.isatty()) and not as_json
    if may_ask and os.path.lexists(config := folder / "spillway.toml"):
        raise click.ClickException(f"{config}: it exists already; move it away, or write elsewhere")
    border = read_border(options, may_ask=may_ask, ask_all=store is None)
    try:
        with all_or_nothing() as files:
            written = write_site(files, folder, border, store)
            needs.load_site(written.config)
    except (ConfigError, CertificateError, OSError) as error:
        raise click.ClickException(f"{error}\nNothing is written.") from None
    _print_written(written, as_json)


def _print_written(written: Written, as_json: bool) -> None:
    if as_json:
        print_json(
            {
                "config": str(written.config),
                "tokens": {name: str(path) for name, path in written.tokens.items()},
                "files": list(map(str, written.files)),
                "steps": list(map(asdict, written.steps)),
                "warnings": written.warnings,
            }
        )
        return
    tokens = ", ".join(path.name for path in written.tokens.values())
    click.echo(f"Wrote {written.config}, with the tokens {tokens}.")
    click.echo("The config has only their digests, so each token can move to where it is used.")
    for step in written.steps:
        click.echo("\n  ".join([f"\n{step.what}:", *step.commands]))
    for warning in written.warnings:
        click.echo(f"Warning: {warning}.", err=True)


@click.group()
def token() -> None:
    """Make tokens, and give the digests that a config holds in their place."""


@token.command()
@click.argument("file", type=PATH)
@json_option
def new(file: Path, as_json: bool) -> None:
    """Write a token into a new FILE that only its owner can read, and print its digest."""
    made = new_token()
    try:
        with all_or_nothing() as files:
            files.file(file, made + "\n", PRIVATE)
    except ConfigError as error:
        raise click.ClickException(str(error)) from None
    _print_digest(made, as_json)


@token.command()
@click.argument("file", type=PATH)
@json_option
def digest(file: Path, as_json: bool) -> None:
    """Print the digest of the token in FILE."""
    try:
        _print_digest(read_token(file), as_json)
    except ValueError as error:
        raise click.ClickException(printable(str(error))) from None


def _print_digest(secret: str, as_json: bool) -> None:
    if as_json:
        print_json({"token_sha256": token_digest(secret).hex()})
    else:
        click.echo(f'token_sha256 = "{token_digest(secret).hex()}"')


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
            notes.append(printable(_write_imported(output, toml, secret)))
    except ConfigError as error:
        fail_with(error, as_json)
    if as_json:
        print_json({"ok": True, "errors": [], "notes": notes, "config": toml})
        return
    for note in notes:
        click.echo(f"note: {note}", err=True)
    # The config is printed as bytes, because TOML is UTF-8 whatever the locale.
    click.echo(printable(f"Wrote {output}.") if output else toml.rstrip().encode())


def _token_beside(path: Path) -> str:
    token = path.parent / _TOKEN_FILE
    try:
        return read_token(token) if os.path.lexists(token) else new_token()
    except ValueError as error:
        raise ConfigError(path, str(error)) from None


def _write_imported(path: Path, toml: str, secret: str) -> str:
    """Write a config that loads, or nothing. Return a note about the operator's token."""
    token = path.parent / _TOKEN_FILE
    with all_or_nothing() as files:
        files.file(path, toml, PUBLIC)
        if os.path.lexists(token):
            note = f"the operator's token is the one that {token} already holds"
        else:
            note = f"the operator's token is in {token}"
            files.file(token, secret + "\n", PRIVATE)
        needs.load_site(path)
    return note
