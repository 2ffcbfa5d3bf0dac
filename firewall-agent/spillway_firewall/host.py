"""Check the host's settings, and run programs on it."""

import os
import shutil
import subprocess
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from spillway.api.values import printable
from spillway_firewall.conntrack import Events

_SYSCTL, _INTERFACES = Path("/proc/sys"), Path("/sys/class/net")
_EVENTS = "net.netfilter.nf_conntrack_events"
_EVENTS_REMEDY = f"run `sysctl {_EVENTS}=1`"
# The bridge's settings use these names for the rules of each IP version.
IP_TABLES = {"IPv4": "iptables", "IPv6": "ip6tables"}
_FORWARDING = "net.ipv4.ip_forward", "net.ipv6.conf.all.forwarding"
_IF_ROUTED = "if this firewall is a router, set `routed = true` in the agent's config"


class HostError(Exception):
    """The host lacks something that the agent needs. The message gives the remedy."""


class Timeouts(NamedTuple):
    """The kernel's timeouts for a connection that is in use, in seconds."""

    tcp: int
    udp: int


def timeouts() -> Timeouts:
    names = "tcp_timeout_established", "udp_timeout_stream"
    return Timeouts(*(sysctl(f"net.netfilter.nf_conntrack_{name}") or 1 for name in names))


def check(*, routed: bool) -> None:
    """Raise `HostError` if the agent cannot work here."""
    if (events := sysctl(_EVENTS)) is None:
        raise HostError("the kernel has no conntrack events; run `modprobe nf_conntrack_netlink`")
    try:
        with closing(Events()):
            pass
    except PermissionError:
        raise HostError(
            "the agent needs CAP_NET_ADMIN; under systemd, set AmbientCapabilities=CAP_NET_ADMIN"
        ) from None
    except OSError as error:
        raise HostError(
            f"cannot reach conntrack ({error}); run `modprobe nf_conntrack_netlink`"
        ) from None
    if events == 0:
        raise HostError(f"conntrack events are off; {_EVENTS_REMEDY}")
    if routed and not _forwards():
        wanted = " ".join(f"{name}=1" for name in _FORWARDING)
        raise HostError(
            f"the config says `routed = true`, but this host does not route; run `sysctl {wanted}`"
            ", or remove that key if the firewall is a bridge"
        )
    if not routed and not any(map(bridges_call, IP_TABLES)):
        raise HostError(f"{_unbridged('traffic', *IP_TABLES.values())}; {_IF_ROUTED}")


def faults(*, routed: bool) -> list[str]:
    """Return a message for each setting that is wrong but does not stop the agent."""
    found = []
    if not routed:
        found += [_unbridged(v, table) for v, table in IP_TABLES.items() if not bridges_call(v)]
        if _looks_routed():
            found.append(f"this host routes, and has no bridge; {_IF_ROUTED}")
    if sysctl(_EVENTS) == 2:
        found.append(
            "connections that open while the agent is down raise no events, "
            f"and are not replicated; {_EVENTS_REMEDY}"
        )
    return found


def settings() -> list[int | None]:
    """Return the settings that decide what is filtered, so that a caller can notice a change."""
    tagged = (sysctl(f"net.bridge.bridge-nf-filter-{kind}-tagged") for kind in ("vlan", "pppoe"))
    return [sysctl(_EVENTS), *tagged, *map(bridges_call, IP_TABLES), _looks_routed()]


def _forwards() -> bool:
    return any(map(sysctl, _FORWARDING))


def _looks_routed() -> bool:
    return _forwards() and not any(_INTERFACES.glob("*/bridge"))


def _unbridged(what: str, *tables: str) -> str:
    wanted = " ".join(f"net.bridge.bridge-nf-call-{table}=1" for table in tables)
    return (
        f"bridged {what} does not reach Netfilter, and crosses the firewall unfiltered; "
        f"run `modprobe br_netfilter` and `sysctl {wanted}`"
    )


def find_program(name: str, package: str) -> str:
    path = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"])
    if (program := shutil.which(name, path=path)) is None:
        raise HostError(f"cannot find {name}; install the package {package}")
    return program


def run(program: str, *arguments: str, stdin: str = "", timeout: float = 30.0) -> str:
    name = Path(program).name
    try:
        done = subprocess.run(
            [program, *arguments],
            input=stdin,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise HostError(f"cannot run {name}: {error}") from None
    if done.returncode != 0:
        output = " ".join((done.stderr or done.stdout).split())
        raise HostError(f"{name} failed: {printable(output)[:1000]}")
    return done.stdout


def nft(*arguments: str, stdin: str = "") -> str:
    return run(find_program("nft", "nftables"), *arguments, stdin=stdin)


def bridges_call(version: str) -> bool:
    """Return whether bridged traffic of this IP version reaches Netfilter."""
    table = IP_TABLES[version]
    if (everywhere := sysctl(f"net.bridge.bridge-nf-call-{table}")) is None:
        return False
    own_settings = _INTERFACES.glob(f"*/bridge/nf_call_{table}")
    return bool(everywhere) or any(int(path.read_text()) for path in own_settings)


def sysctl(name: str) -> int | None:
    try:
        return int((_SYSCTL / name.replace(".", "/")).read_text())
    except FileNotFoundError:
        return None
