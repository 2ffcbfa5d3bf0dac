"""A border that can be described in a few answers, and the config's text for it."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from importlib.resources import files
from ipaddress import ip_address, ip_network
from pathlib import Path
from string import Template
from typing import NamedTuple

import tomli_w

from spillway.api.tokens import token_digest
from spillway.api.values import IPAddress, IPNetwork
from spillway.config.schema import ApiConfig, OpenFlowConfig
from spillway.model.units import Listen

LOOPBACK = ip_address("127.0.0.1")


class LanPort(NamedTuple):
    port: int
    prefixes: tuple[IPNetwork, ...]


class SensorPort(NamedTuple):
    name: str
    port: int


class FirewallPorts(NamedTuple):
    inside: int
    outside: int


@dataclass(frozen=True)
class Border:
    """One switch, which is either cabled around a firewall or fed by taps."""

    dpid: int
    sensors: tuple[SensorPort, ...]
    lans: tuple[LanPort, ...] = ()
    wan: int | None = None
    firewall: FirewallPorts | None = None
    routed: bool = False
    agent: bool = False
    taps: tuple[int, ...] = ()
    local_prefixes: tuple[IPNetwork, ...] = ()
    transfer_nodes: tuple[IPNetwork, ...] = ()
    # The controller's address. Beyond loopback, both listeners get TLS.
    address: IPAddress = LOOPBACK
    is_example: bool = False

    @property
    def needs_tls(self) -> bool:
        return not self.address.is_loopback

    @property
    def api(self) -> Listen:
        return Listen(self.address, ApiConfig().listen.port)

    @property
    def openflow(self) -> Listen:
        return Listen(self.address, OpenFlowConfig().listen.port)

    @property
    def url(self) -> str:
        return f"{'https' if self.needs_tls else 'http'}://{self.api}"


def example(dpid: int) -> Border:
    """Return the border of a config that its user will edit."""
    lan = LanPort(1, (ip_network("192.0.2.0/24"), ip_network("2001:db8:1::/48")))
    sensor = SensorPort("worker-1", 5)
    return Border(dpid, (sensor,), (lan,), 2, FirewallPorts(3, 4), is_example=True)


def config_text(border: Border, store: Path, tokens: Mapping[str, str], fingerprint: str) -> str:
    """Return the commented config. `fingerprint` is that of the switch's certificate, or ""."""
    digests = {name: token_digest(token).hex() for name, token in tokens.items()}
    tls = "# " * (not border.needs_tls) + 'tls = { certificate = "controller.pem", '
    tls += 'key = "controller.key"'
    identity = f'dpid = "{border.dpid:016x}"'
    if fingerprint:
        identity += "\n# No other certificate may claim this datapath id."
        identity += f'\ncertificate_sha256 = "{fingerprint}"'
    agent = '\n# The agent on the firewall.\n[clients.firewall]\nrole = "firewall"\n'
    nodes = border.transfer_nodes
    return Template(files("spillway.config").joinpath("first.toml").read_text()).substitute(
        digests,
        api=f'listen = "{border.api}"\n{tls} }}',
        openflow=f'listen = "{border.openflow}"\n{tls}, ca = "ca.pem" }}',
        store=tomli_w.dumps({"path": str(store)}).strip(),
        identity=identity,
        examples=" These ports and prefixes are examples: put in your own." * border.is_example,
        cabling="\n".join(_cabling(border)),
        sensors="\n".join(_sensor_groups(border.sensors)),
        observe_only="# " * border.is_example + "observe_only = true",
        local_nets=f"local_nets = {_listed(nodes)}" if nodes else '# local_nets = ["192.0.2.8/29"]',
        agent=f'{agent}token_sha256 = "{digests["firewall"]}"\n' if border.agent else "",
    )


def _cabling(border: Border) -> Iterable[str]:
    if border.firewall is None:
        yield "# The switch forwards nothing. It hands the taps' traffic to the sensors."
        yield 'mode = "passive"'
        yield f"tap_ports = {list(border.taps)}"
        yield f"local_prefixes = {_listed(border.local_prefixes)}"
        return
    yield "# Each port towards the campus, and the local prefixes behind it."
    lans = (
        f"{{ port = {port}, prefixes = {_listed(prefixes)} }}" for port, prefixes in border.lans
    )
    yield f"lan = [{', '.join(lans)}]"
    yield f"wan_port = {border.wan}"
    ports = f"lan_port = {border.firewall.inside}, wan_port = {border.firewall.outside}"
    yield "# The ports to the firewall's inside and outside. For VLANs, or for several uplinks or"
    yield '# switches, see "Describe your border" in the manual.'
    yield f"firewall = {{ {ports}{', routed = true' * border.routed} }}"
    if border.routed:
        yield "# The hosts that may get a bypass around the routing firewall."
        yield f"transfer_nodes = {_listed(border.transfer_nodes)}"


def _sensor_groups(sensors: Iterable[SensorPort]) -> Iterable[str]:
    """Give each sensor a group of its own, named a to z and then by number."""
    for index, sensor in enumerate(sensors):
        group = chr(ord("a") + index) if index < 26 else str(index + 1)
        key = tomli_w.dumps({sensor.name: sensor.port}).strip()
        yield f"sensor_groups.{group}.sensors = {{ {key} }}"


def _listed(prefixes: Iterable[IPNetwork]) -> str:
    return json.dumps([str(prefix) for prefix in prefixes])
