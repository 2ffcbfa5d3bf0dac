"""The commands that the zeekctl plugin calls. Each takes the site as JSON."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import click
from pydantic import BaseModel, TypeAdapter

from spillway.api.settings import ConfigError
from spillway.api.values import printable
from spillway.config.networks import read_networks
from spillway.sensor_site.config import write_config
from spillway.sensor_site.hosts import Host, HostAway, HostError, interface_of

_HOSTS = TypeAdapter(list[Host])


class SensorSite(BaseModel):
    folder: Path
    networks: Path
    port: int
    log_format: str
    # This is empty if the site is no longer sensor-only.
    hosts: list[Host]

    def write_config(self, folder: Path) -> Path:
        clients = [host.client for host in self.hosts]
        return write_config(folder, read_networks(self.networks), clients, self.port)


@contextmanager
def _parsed(text: str) -> Iterator[SensorSite]:
    try:
        site = SensorSite.model_validate_json(text)
        for host in site.hosts:
            host.interfaces = sorted(set(map(interface_of, host.interfaces)))
        yield site
    except (ConfigError, HostError, OSError) as error:
        raise click.ClickException(printable(" ".join(str(error).splitlines()))) from None


def _warn(error: HostError, consequence: str) -> None:
    click.echo(printable(f"{error}; {consequence}"), err=True)


@click.group()
def main() -> None:
    """Set up a sensor-only site for zeekctl. Warnings and errors go to standard error."""


@main.command()
@click.argument("text")
def check(text: str) -> None:
    """Check the networks and every capture interface."""
    with _parsed(text) as site, TemporaryDirectory() as folder:
        site.write_config(Path(folder))
        for host in site.hosts:
            try:
                host.call("check")
            except HostAway as error:
                _warn(error, "its agent starts once it can be reached")


@main.command()
@click.argument("text")
def prepare(text: str) -> None:
    """Write the config, and print the commands to keep running, as JSON, by their names."""
    with _parsed(text) as site:
        site.folder.mkdir(mode=0o700, exist_ok=True)
        _detach_unused(site)
        commands = {}
        if site.hosts:
            options = ["-c", str(site.write_config(site.folder)), "--log-format", site.log_format]
            commands["controller"] = [sys.executable, "-P", "-m", "spillway", "controller"]
            commands["controller"] += options
        for host in site.hosts:
            token = site.folder / f"{host.client}.token"
            commands[host.client] = host.agent_command(token, site.port, site.log_format)
    click.echo(json.dumps(commands))


def _detach_unused(site: SensorSite) -> None:
    """Take the filter off the interfaces that have left the site. No agent would end its shunts."""
    record = site.folder / "interfaces.json"
    wanted = {(host.address, name) for host in site.hosts for name in host.interfaces}
    for host in _HOSTS.validate_json(record.read_bytes()) if record.exists() else []:
        for name in (each for each in host.interfaces if (host.address, each) not in wanted):
            try:
                host.model_copy(update={"interfaces": [name]}).call("detach")
            except HostError as error:
                _warn(error, f"if {name} still has the filter, run `spillway-sensor detach` there")
    (new := record.with_suffix(".new")).write_bytes(_HOSTS.dump_json(site.hosts))
    new.replace(record)


if __name__ == "__main__":
    main()
