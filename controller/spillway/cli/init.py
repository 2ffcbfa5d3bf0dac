"""The commands that write a config or a token: `init`, `token` and `import`."""

import os
import shlex
from contextlib import ExitStack
from importlib.resources import files
from pathlib import Path
from string import Template

import click
import tomli_w

from spillway.api.client import new_token, read_token, token_digest
from spillway.api.settings import ConfigError
from spillway.api.values import IPNetwork, parse_dpid, parse_network, printable
from spillway.cli.common import (
    PATH,
    Parsed,
    fail_with,
    json_option,
    print_json,
)
from spillway.inspect import needs
from spillway.scipass.importer import convert

_CLIENTS = ("admin", "zeek", "prometheus")


def _parse_dpid(text: str) -> int:
    """Parse a datapath id, which `ovs-vsctl get` prints in quotes."""
    return parse_dpid(text.strip('"'))


@click.command()
@click.argument("folder", type=PATH, default=".")
@click.option(
    "--dpid", type=Parsed("dpid", _parse_dpid), default="1", help="The switch's datapath id."
)
@click.option(
    "--store",
    type=click.Path(path_type=Path, dir_okay=False),
    help="The store's file, in a folder that exists. Default: beside the config.",
)
@json_option
def init(folder: Path, dpid: int, store: Path | None, as_json: bool) -> None:
    """Write a commented spillway.toml and its tokens into FOLDER. Nothing is overwritten."""
    if folder.suffix == ".toml" and not folder.exists():
        raise click.UsageError(printable(f"name the config's folder, such as {folder.parent}"))
    config, tokens = folder / "spillway.toml", {name: new_token() for name in _CLIENTS}
    paths = {name: folder / f"{name}.token" for name in tokens}
    text = Template(files("spillway.config").joinpath("first.toml").read_text()).substitute(
        {name: token_digest(token).hex() for name, token in tokens.items()},
        dpid=f"{dpid:016x}",
        store=tomli_w.dumps({"path": str(store.absolute()) if store else "spillway.db"}).strip(),
    )
    try:
        for missing in reversed([each for each in (folder, *folder.parents) if not each.is_dir()]):
            missing.mkdir(exist_ok=True)
            missing.chmod(0o755)
        with ExitStack() as undo:
            _create_file(config, text, 0o644, undo)
            for name, token in tokens.items():
                _create_file(paths[name], token + "\n", 0o600, undo)
            needs.load_site(config)
            undo.pop_all()
    except ConfigError as error:
        raise click.ClickException(f"{error}\nNothing is written.") from None
    except OSError as error:
        raise click.ClickException(printable(f"cannot make {folder}: {error.strerror}")) from None
    if as_json:
        print_json({"config": str(config), "tokens": {n: str(p) for n, p in paths.items()}})
        return
    lines = [
        f"Wrote {config}, with the tokens {', '.join(path.name for path in paths.values())}.",
        "The config has only their digests, so move each token to where it is used.",
        "Put your own ports and prefixes into it, and then:",
        f"  spillway check {shlex.quote(str(config))}",
        f"  spillway controller -c {shlex.quote(str(config))}",
        f"  export SPILLWAY_TOKEN_FILE={shlex.quote(str(paths['admin'].absolute()))}",
        "  spillway status",
    ]
    click.echo("\n".join(map(printable, lines)))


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
        with ExitStack() as undo:
            _create_file(file, made + "\n", 0o600, undo)
            undo.pop_all()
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
    with ExitStack() as undo:
        _create_file(path, toml, 0o644, undo)
        if os.path.lexists(token):
            note = f"the operator's token is the one that {token} already holds"
        else:
            note = f"the operator's token is in {token}"
            _create_file(token, secret + "\n", 0o600, undo)
        needs.load_site(path)
        undo.pop_all()
    return note


def _create_file(path: Path, text: str, mode: int, undo: ExitStack) -> None:
    """Write a file that does not exist yet. `undo` removes it again, unless it is emptied first."""
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        undo.callback(path.unlink)
        with os.fdopen(descriptor, "w", encoding="utf-8") as file:
            # The umask must not apply, because the service reads its config as another user.
            os.fchmod(descriptor, mode)
            file.write(text)
    except FileExistsError:
        raise ConfigError(path, "it exists already; move it away, or write elsewhere") from None
    except OSError as error:
        raise ConfigError(path, f"cannot write it: {error.strerror}") from None
