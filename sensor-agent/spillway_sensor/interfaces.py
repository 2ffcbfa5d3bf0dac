"""Check that an interface only captures, and set it up so that XDP sees its VLAN tags."""

import json
import os
import re
import socket
import subprocess
from ipaddress import ip_network
from pathlib import Path

_PATH = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"])
_TIMEOUT = 30
_ETHERNET = "1"
# An interface has these routes as soon as it is up.
_AUTOMATIC = ip_network("fe80::/10"), ip_network("ff00::/8")
_OWN_TRAFFIC = "so it may carry this host's own traffic"


class Unusable(Exception):
    """The filter cannot run on an interface. The message says why, and what to do."""


def index_of(name: str) -> int:
    try:
        return socket.if_nametoindex(name)
    except (OSError, ValueError):
        known = ", ".join(each for _, each in socket.if_nameindex())
        raise Unusable(f"there is no interface {name}; this host has {known}") from None


def check_capture_only(name: str) -> None:
    """Refuse an interface on which a dropped packet might be more than a copy."""
    index_of(name)
    folder = Path("/sys/class/net", name)
    if (folder / "type").read_text().strip() != _ETHERNET:
        raise Unusable(f"{name} is no Ethernet interface; name the one that a tap is plugged into")
    for upper in (each.name.removeprefix("upper_") for each in folder.glob("upper_*")):
        raise Unusable(f"{upper} is built on {name}, {_OWN_TRAFFIC}")
    for lower in (each.name.removeprefix("lower_") for each in folder.glob("lower_*")):
        raise Unusable(
            f"{name} is built on {lower}, whose frames lose their VLAN tags before XDP would see "
            "them; Zeek must read a card itself, and not a bond, a bridge or a VLAN interface"
        )
    [link] = json.loads(_run("ip", "-json", "address", "show", "dev", name))
    for address in (each["local"] for each in link["addr_info"]):
        if not _is_automatic(address):
            raise Unusable(
                f"{name} has the address {address}, {_OWN_TRAFFIC}; a capture interface needs "
                "none, and should have IPv6 turned off"
            )
    for route in json.loads(_run("ip", "-json", "route", "show", "table", "all", "dev", name)):
        if route["dst"] == "default" or not _is_automatic(route["dst"]):
            raise Unusable(f"{name} has the route to {route['dst']}, {_OWN_TRAFFIC}")


def vlan_offloads(name: str) -> list[str]:
    """Return the features by which the card takes VLAN tags off before XDP sees them."""
    features = _run("ethtool", "--show-features", name)
    found = re.findall(r"^(rx-vlan-offload|rx-vlan-stag-hw-parse): on(.*)", features, re.MULTILINE)
    for feature, remark in found:
        if "fixed" in remark:
            raise Unusable(f"{name} cannot turn {feature} off, so XDP could not tell VLANs apart")
    return [feature for feature, _ in found]


def show_vlan_tags(name: str) -> None:
    if features := vlan_offloads(name):
        _run("ethtool", "--features", name, *(word for f in features for word in (f, "off")))


def _is_automatic(prefix: str) -> bool:
    return any(ip_network(prefix).network_address in each for each in _AUTOMATIC)


def _run(*command: str) -> str:
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, timeout=_TIMEOUT, env={"PATH": _PATH}
        )
    except FileNotFoundError:
        raise Unusable(f"the program {command[0]} is missing; install it") from None
    except subprocess.TimeoutExpired:
        raise Unusable(f"`{' '.join(command)}` did not end within {_TIMEOUT} s") from None
    if done.returncode:
        raise Unusable(f"`{' '.join(command)}` failed: {done.stderr.strip()}")
    return done.stdout
