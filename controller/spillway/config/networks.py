"""Read the local prefixes from zeekctl's networks.cfg."""

import ipaddress
from pathlib import Path

from spillway.api.settings import ConfigError, read_text
from spillway.api.values import IPNetwork


def read_networks(path: Path) -> list[IPNetwork]:
    """Return the file's prefixes, which may overlap there, as disjoint ones."""
    found = []
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if (word := next(iter(line.split()), "#")).startswith("#"):
            continue
        try:
            prefix = ipaddress.ip_network(word.replace("[", "").replace("]", ""), strict=False)
        except ValueError:
            raise ConfigError(path, f"line {number}: {word} is no prefix") from None
        if not (prefix.is_link_local or prefix.is_multicast):
            found.append(prefix)
    if not found:
        raise ConfigError(path, "it lists no network; add the site's own, such as 192.0.2.0/24")
    return [
        *ipaddress.collapse_addresses(p for p in found if isinstance(p, ipaddress.IPv4Network)),
        *ipaddress.collapse_addresses(p for p in found if isinstance(p, ipaddress.IPv6Network)),
    ]
