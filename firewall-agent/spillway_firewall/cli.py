"""The `spillway-firewall` command."""

import json
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import click

from spillway.api.access import Access, ca_option
from spillway.api.client import DEFAULT_URL
from spillway.api.settings import ConfigError, read_settings
from spillway.api.values import parse_dpid, parse_network, printable
from spillway.util.logs import log_option, start_logging
from spillway_firewall import agent, host, mark_rules, nfshunt, port_reuse
from spillway_firewall.config import Config
from spillway_firewall.rule_monitor import RuleMonitor
from spillway_firewall.ruleset_audit import LoadedRuleset

_FILE = click.Path(path_type=Path)
_config_option = click.option(
    "-c", "--config", "path", type=_FILE, help="The agent's TOML config. Every key has a default."
)
_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except (ConfigError, host.HostError) as error:
        raise click.ClickException(str(error)) from None
    except ValueError as error:
        raise click.UsageError(printable(str(error))) from None


def _load(path: Path | None) -> Config:
    if path is None:
        return Config()
    config = read_settings(path, Config)
    files = {"token_file": config.token_file, "ca_file": config.ca_file}
    return config.model_copy(update={key: f and path.parent / f for key, f in files.items()})


@click.group()
@click.version_option(package_name="spillway")
def main() -> None:
    """Shunt the connections that a Linux firewall marks, and help bypassed ones return to it."""


@main.command()
@_config_option
@click.option(
    "--url",
    help="The URL of the controller's API. The default is the config's url, "
    f"then SPILLWAY_URL, then {DEFAULT_URL}.",
)
@click.option(
    "--token-file",
    type=_FILE,
    help="Read the token from this file. The default is the config's token_file, "
    "then SPILLWAY_TOKEN, then the file that SPILLWAY_TOKEN_FILE names.",
)
@ca_option
@log_option
def run(
    path: Path | None,
    url: str | None,
    token_file: Path | None,
    ca_file: Path | None,
    log_format: str,
) -> None:
    """Run the agent."""
    start_logging(log_format)
    with _plain_errors():
        config = _load(path)
        url = url or config.url or os.environ.get("SPILLWAY_URL", DEFAULT_URL)
        if config.cluster.is_member:
            # Close an unfiltered bridge first, in case the agent cannot start. If this fails, the
            # running agent reports it.
            with suppress(host.HostError):
                RuleMonitor(config, may_close=True).apply()
        access = Access(url, token_file or config.token_file, ca_file or config.ca_file)
        host.check(routed=config.routed)
        access.serve(lambda client: agent.run(config, client))


@main.command()
@_config_option
@log_option
def boot(path: Path | None, log_format: str) -> None:
    """Load the agent's rules, and close the firewall if nothing filters it.

    Run this before the network comes up. The agent opens the firewall once there are rules.
    """
    start_logging(log_format)
    with _plain_errors():
        # A mistake in the config must leave neither a router nor a bridge open. The bridge comes
        # last, because the same rules may filter a router and miss bridged traffic.
        configs = [Config(routed=True), Config()]
        try:
            configs = [_load(path)]
        finally:
            for config in configs:
                RuleMonitor(config, may_close=True).apply()


@main.command()
@_config_option
@_json_option
def check(path: Path | None, as_json: bool) -> None:
    """Check the config and the host, and list any traffic that crosses the firewall unfiltered.

    This command changes nothing.
    """
    errors, warnings = [], []
    try:
        config = _load(path)
        routed = config.routed
        host.check(routed=routed)
        host.nft("--check", "-f", "-", stdin=port_reuse.RULES)
        ruleset = LoadedRuleset.read()
        if config.cluster.take_ruleset and not ruleset.filters(routed=routed):
            warnings = ["the firewall has no rules yet; check again once it has the controller's"]
        errors = host.faults(routed=routed) + ([] if warnings else ruleset.gaps(routed=routed))
    except (ConfigError, host.HostError) as error:
        errors = str(error).splitlines()
    if as_json:
        click.echo(json.dumps({"ok": not errors, "errors": errors, "warnings": warnings}, indent=2))
        raise SystemExit(bool(errors))
    if errors:
        raise click.ClickException("\n".join(errors))
    click.echo("".join(f"Warning: {warning}\n" for warning in warnings) + "The agent can run here.")


@main.command()
@click.argument("kind", type=click.Choice(["nftables", "iptables"]), default="nftables")
@_config_option
@click.option("--lan", metavar="INTERFACE", help="The firewall's interface towards the LAN.")
@click.option("--wan", metavar="INTERFACE", help="The firewall's interface towards the WAN.")
@click.option(
    "--apply", is_flag=True, help="Load the rules on this host, instead of printing them."
)
def rules(kind: str, path: Path | None, lan: str | None, wan: str | None, apply: bool) -> None:
    """Print the marking rules, with which one line of policy can mark a connection."""
    with _plain_errors():
        config = _load(path)
        lan, wan = lan or config.lan_interface, wan or config.wan_interface
        if not (lan and wan):
            if apply:
                raise ValueError("name the firewall's interfaces, with --lan and --wan")
            lan, wan = lan or "lan0", wan or "wan0"
            click.echo(
                f"These rules are for ports {lan} and {wan}; name yours with --lan and --wan.",
                err=True,
            )
        text = (mark_rules.nftables if kind == "nftables" else mark_rules.iptables)(
            config, lan, wan
        )
        if not apply:
            click.echo(text, nl=False)
        elif missing := {lan, wan} - {name for _, name in socket.if_nameindex()}:
            raise host.HostError(f"this host has no interface {min(missing)}")
        elif kind == "nftables":
            host.nft("-f", "-", stdin=text)
        else:
            host.find_program("iptables", "iptables")
            host.run("/bin/sh", stdin=text)


@main.command("import")
@click.argument("file", type=_FILE)
@click.option(
    "--local", multiple=True, metavar="PREFIX", help="A local prefix. Repeat this for each one."
)
@click.option("--wan-port", type=int, help='The "fast" port that faces the WAN.')
@click.option("--dpid", help="The switch's datapath id.")
@click.option(
    "-o", "--output", "folder", type=_FILE, default=".", help="Write the files in this folder."
)
@_json_option
def import_(
    file: Path,
    local: tuple[str, ...],
    wan_port: int | None,
    dpid: str | None,
    folder: Path,
    as_json: bool,
) -> None:
    """Convert nfshunt.json into firewall.toml, the controller's spillway.toml, and tokens."""
    with _plain_errors():
        prefixes = [parse_network(prefix) for prefix in local]
        answers = nfshunt.Answers(prefixes, wan_port, None if dpid is None else parse_dpid(dpid))
        imported = nfshunt.convert(file, answers)
    contents = {
        folder / "firewall.toml": imported.agent,
        folder / "spillway.toml": imported.controller,
    }
    for name, token in imported.tokens.items():
        contents[folder / name] = token + "\n"
    try:
        if taken := [path for path in contents if path.exists()]:
            raise click.ClickException(printable(f"{taken[0]} exists; name another folder with -o"))
        folder.mkdir(parents=True, exist_ok=True)
        for path, content in contents.items():
            path.touch(0o600 if path.suffix == ".token" else 0o644, exist_ok=False)
            path.write_text(content)
    except OSError as error:
        raise click.ClickException(
            printable(f"cannot write {error.filename}: {error.strerror}")
        ) from None
    if as_json:
        click.echo(
            json.dumps({"files": list(map(str, contents)), "notes": imported.notes}, indent=2)
        )
    else:
        lines = [f"Wrote {', '.join(map(str, contents))}.", *(f"Note: {n}" for n in imported.notes)]
        click.echo("\n".join(map(printable, lines)))
