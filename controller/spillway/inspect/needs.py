"""What a config needs of its switches: room in their tables, ports and capabilities."""

from collections.abc import Iterator
from pathlib import Path

from spillway.api.queries import Probe
from spillway.api.settings import BadKey, ConfigError
from spillway.api.status import MismatchCode, Status
from spillway.backends.openflow.default_paths import ingress_paths as ingress_paths
from spillway.backends.openflow.default_paths import most_entries as most_entries
from spillway.backends.openflow.table import count_entries as count_entries
from spillway.config.load import Site, load
from spillway.config.schema import Config

_ALWAYS = ("prefixes", "tcp_ports", "udp_ports", "outputs", "timeouts")
# A switch's section of the config can claim or turn off each of these.
_CLAIMED = ("tcp_flags", "port_masks", "groups")


def load_site(path: Path) -> Site:
    """Read a config, and check that its default paths fit into its switches' tables."""
    site = load(path)
    try:
        for name in site.config.switches:
            count_entries(site.config, name)
    except BadKey as error:
        raise ConfigError(path, f"{error.key}: {error}") from None
    return site


def needs(config: Config, name: str) -> dict[str, str]:
    """Return each capability that the switch must have, with what needs it."""
    needed = dict.fromkeys(_ALWAYS, "Spillway")
    switch = config.switches[name]
    if not switch.allow_syn and any(d.firewalls for d in config.domains_on(name).values()):
        needed["tcp_flags"] = "TCP bypasses"
    needed |= {key: f"switches.{name}.{key}" for key in _CLAIMED if getattr(switch, key)}
    for each, domain in config.domains_on(name).items():
        if any(prefix.version == 6 for prefix in domain.prefixes):
            needed["ipv6"] = f"the IPv6 prefixes of domain {each}"
        if domain.is_routed or domain.names_vlans:
            needed["rewrites"] = (
                f"the {'routing firewall' if domain.is_routed else 'VLANs'} of domain {each}"
            )
        if any(len(link.lans) > 1 for link in domain.cabling):
            needed["multicast"] = f"the several LAN ports of domain {each}"
    return needed


def faults(config: Config, name: str, probe: Probe) -> Iterator[str]:
    """Yield the reasons why the config cannot work on this switch."""
    needed = needs(config, name)
    for finding in probe.findings:
        if finding.works is False and (by := needed.get(finding.capability)):
            yield f"switch {name} lacks {finding.capability}, needed by {by}"
    for key, port in _ports(config, name):
        if port not in (*probe.ports_up, *probe.ports_down):
            yield f"switch {name} has no port {port}, which is {key}"


def mismatches(config: Config, status: Status) -> Iterator[str]:
    """Yield what the running controller has seen in the traffic that this config disagrees with."""
    for running in status.domains:
        domain = config.domains.get(running.name)
        links = {link.name: link for link in domain.cabling} if domain else {}
        for mismatch in (each for each in running.mismatches if each.link in links):
            link = links[mismatch.link]
            mended: dict[str, bool] = {
                MismatchCode.ROUTES: link.router is not None,
                MismatchCode.BRIDGES: link.router is None,
                MismatchCode.RETAGS: not link.is_transparent,
            }
            if mismatch.code not in mended:
                yield f"domain {running.name}, under the running config: {mismatch.text}"
            elif not mended[mismatch.code]:
                yield f"domain {running.name}: {mismatch.text}"


def hints(config: Config, name: str, probe: Probe) -> Iterator[str]:
    """Yield what the operator should know, but what does not stop the config from working."""
    unused = {key for key in _CLAIMED if getattr(config.switches[name], key) is False}
    for finding in probe.findings:
        if finding.works and finding.capability in unused:
            yield f"the switch has what switches.{name}.{finding.capability} = false turns off"
    for key, port in _ports(config, name):
        if port in probe.ports_down:
            yield f"port {port}, which is {key}, is down"


def _ports(config: Config, name: str) -> Iterator[tuple[str, int]]:
    for each, domain in config.domains_on(name).items():
        yield from ((f"domains.{each}.{key}", port) for key, port in domain.ports())
