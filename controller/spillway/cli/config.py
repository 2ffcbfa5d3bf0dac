"""The commands that read or write a config: `controller`, `check`, `init`, `token`, `import`."""

import asyncio
import os
import shlex
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

import click
import tomli_w

from spillway.api.client import Access, Client, Unreachable, new_token, read_token, token_digest
from spillway.api.messages import Code, Refusal
from spillway.api.settings import ConfigError
from spillway.api.values import IPNetwork, parse_dpid, parse_network, printable
from spillway.cli.common import (
    PATH,
    Parsed,
    fail_with,
    json_option,
    print_json,
    print_table,
    with_client,
)
from spillway.config.load import ConfigConflict, Site
from spillway.inspect import needs
from spillway.interfaces.store import StoreError
from spillway.scipass.importer import convert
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


_STATUS_WAIT = 2.0
_PROBE_ANSWERS = {True: "yes", False: "no", None: "unknown"}


@click.command()
@with_client
async def _online(client: Client, job: Callable[[Client], Awaitable[None]]) -> None:
    """Run a job with a client. `check` borrows these options, and only sometimes needs a token."""
    await job(client)


@click.command(params=list(_online.params))
@click.argument("file", type=PATH)
@click.option(
    "--preview", is_flag=True, help="Show what the config would change if it were loaded."
)
@click.option("--against", type=PATH, help="Preview against this older config and its store.")
@click.option(
    "--probe", is_flag=True, help="Try what the connected switches can do. For operators."
)
@click.option("--boot-file", is_flag=True, help="Print a table for Open vSwitch to load at boot.")
@click.option("--switch", help="The switch to probe, or to print the table of.")
@json_option
@click.pass_context
def check(
    ctx: click.Context,
    /,
    file: Path,
    preview: bool,
    against: Path | None,
    probe: bool,
    boot_file: bool,
    switch: str | None,
    as_json: bool,
    **connection: Any,
) -> None:
    """Check a config. Only --probe touches a switch, and it does not affect traffic.

    With a token and a running controller, it also names traffic that disagrees with the config.
    """
    if bool(preview or against) + probe + boot_file > 1:
        raise click.UsageError("give only one of --preview, --probe and --boot-file")
    if switch and not (probe or boot_file):
        raise click.UsageError("--switch goes with --probe or --boot-file")
    try:
        site = needs.load_site(file)
        names = [switch] if switch else list(site.config.switches)
        if names[0] not in site.config.switches or (boot_file and len(names) > 1):
            raise click.UsageError(f"--switch: name one of {', '.join(site.config.switches)}")
        if against:
            asyncio.run(_preview(site, needs.load_site(against), as_json))
        elif preview:
            ctx.invoke(_online, job=lambda client: _preview(site, client, as_json), **connection)
        elif probe:
            ctx.invoke(_online, job=lambda api: _probe(site, names, api, as_json), **connection)
        elif boot_file:
            asyncio.run(_boot_file(site, names[0], as_json))
        else:
            _summarise(file, site, asyncio.run(_mismatches(site, **connection)), as_json)
    except (ConfigConflict, ConfigError, StoreError) as error:
        fail_with(error, as_json)


async def _mismatches(
    site: Site, url: str, token_file: Path | None, ca_file: Path | None
) -> list[str]:
    """Return how the traffic disagrees with a config. Only a running controller can tell."""
    try:
        async with (
            asyncio.timeout(_STATUS_WAIT),
            Access(url, token_file, ca_file).client() as client,
        ):
            return list(needs.mismatches(site.config, await client.status()))
    except (ValueError, Refusal, Unreachable, TimeoutError):
        return []


def _summarise(file: Path, site: Site, warnings: list[str], as_json: bool) -> None:
    switches = {
        name: {
            "dpid": f"{switch.dpid:016x}",
            "domains": list(site.config.domains_on(name)),
            "default_entries": needs.count_entries(site.config, name),
            "max_entries": switch.max_entries,
        }
        for name, switch in site.config.switches.items()
    }
    if as_json:
        print_json({"ok": True, "errors": [], "warnings": warnings, "switches": switches})
        return
    click.echo(f"{file} is valid.")
    for name, facts in switches.items():
        standing = any(d.standing_bypasses for d in site.config.domains_on(name).values())
        click.echo(
            f"switch {name} ({facts['dpid']}): the default paths "
            f"{'and standing bypasses ' * standing}take up to "
            f"{facts['default_entries']} of {facts['max_entries']} entries"
        )
    for warning in warnings:
        click.echo(printable(f"Warning: {warning}."))


async def _preview(site: Site, old: Site | Client, as_json: bool) -> None:
    # This import loads os-ken and the store, which most commands do not need.
    from spillway.inspect.preview import present_of_controller, present_of_store, preview

    present = await (present_of_store(old) if isinstance(old, Site) else present_of_controller(old))
    found = await preview(site, present)
    if as_json:
        print_json({"ok": True, "errors": [], **found.model_dump(mode="json")})
        return
    lines = []
    for name, changes in found.switches.items():
        lines.append(
            f"switch {name}: {len(changes.added)} entries added, {len(changes.changed)} changed, "
            f"{len(changes.removed)} removed, {changes.unchanged} unchanged"
        )
        for sign, entries in (("+", changes.added), ("~", changes.changed), ("-", changes.removed)):
            for entry in entries:
                was = f" (was {before})" if (before := getattr(entry, "actions_before", "")) else ""
                why = " ".join([entry.purpose, *entry.shunts])
                lines.append(f"{sign} {entry.match} actions={entry.actions}{was}  # {why}")
    lines.append(f"Shunts that would end: {len(found.ending) or 'none'}")
    for ending in found.ending:
        shunt = ending.shunt
        lines.append(f"  {shunt.action} {shunt.client}/{shunt.id}, {shunt.match}: {ending.reason}")
    lines += [f"Warning: {warning}." for warning in found.warnings]
    click.echo("\n".join(map(printable, lines)))


async def _probe(site: Site, names: list[str], client: Client, as_json: bool) -> None:
    config, status, reports = site.config, await client.status(), {}
    errors = list(needs.mismatches(config, status))
    # The running config may know a switch by another name.
    running = {switch.dpid: switch.name for switch in status.switches}
    for name in names:
        try:
            if (dpid := f"{config.switches[name].dpid:016x}") not in running:
                raise Refusal(Code.NOT_FOUND, f"the running controller has no switch {dpid}")
            found = await client.probe(running[dpid])
        except Refusal as refusal:
            errors.append(f"cannot probe {name}: {refusal.reason}")
            continue
        needed, hints = needs.needs(config, name), list(needs.hints(config, name, found))
        errors += needs.faults(config, name, found)
        reports[name] = found.model_dump(mode="json") | {"needed": needed, "hints": hints}
        if not as_json:
            click.echo(printable(f"switch {name} speaks OpenFlow {found.openflow}"))
            print_table(
                ["capability", "works", "needed by", ""],
                (
                    (f.capability, _PROBE_ANSWERS[f.works], needed.get(f.capability, ""), f.detail)
                    for f in found.findings
                ),
            )
            for hint in hints:
                click.echo(f"Note: {hint}.")
    if as_json:
        print_json({"ok": not errors, "errors": errors, "switches": reports})
        raise click.exceptions.Exit(bool(errors))
    if errors:
        raise click.ClickException("\n".join(map(printable, errors)))
    click.echo("Nothing that the config needs was found lacking.")


async def _boot_file(site: Site, name: str, as_json: bool) -> None:
    from spillway.inspect.boot_file import boot_file

    made = await boot_file(site, name)
    if as_json:
        print_json({"ok": True, "errors": [], **made.model_dump()})
        return
    click.echo(made.text, nl=False)
    for warning in made.warnings:
        click.echo(printable(f"Warning: {warning}."), err=True)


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
