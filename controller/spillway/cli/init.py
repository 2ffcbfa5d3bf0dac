"""`spillway init` and `spillway token`: a first config, and tokens for it."""

import shlex
from contextlib import ExitStack
from importlib.resources import files
from pathlib import Path
from string import Template

import click
import tomli_w

from spillway.api.client import new_token, read_token, token_digest
from spillway.api.settings import ConfigError
from spillway.api.values import parse_dpid, printable
from spillway.cli.common import PATH, Parsed, json_option, print_json
from spillway.cli.files import create
from spillway.inspect.needs import load_site

_CLIENTS = ("admin", "zeek", "prometheus")


def _parse_dpid(text: str) -> int:
    """`ovs-vsctl get` prints it in quotes."""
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
            create(config, text, 0o644, undo)
            for name, token in tokens.items():
                create(paths[name], token + "\n", 0o600, undo)
            load_site(config)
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
            create(file, made + "\n", 0o600, undo)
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
