"""What the agent needs of its host, and the programs that it runs there."""

import os
import shutil
import subprocess
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from spillway.api.values import printable
from spillway_firewall.conntrack import Events

_SYSCTL = Path("/proc/sys")


class HostError(Exception):
    """The message says what to do."""


class Timeouts(NamedTuple):
    """The kernel's, in seconds, for a connection that is in use."""

    tcp: int
    udp: int


def timeouts() -> Timeouts:
    names = "tcp_timeout_established", "udp_timeout_stream"
    return Timeouts(*(_sysctl(f"net.netfilter.nf_conntrack_{name}") or 1 for name in names))


def check() -> list[str]:
    """Raise `HostError` if the agent cannot work here. Return what is only worth a warning."""
    events, warnings = _sysctl("net.netfilter.nf_conntrack_events"), []
    if events is None:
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
    mend = "run `sysctl net.netfilter.nf_conntrack_events=1`"
    if events == 0:
        raise HostError(f"conntrack events are off; {mend}")
    if events == 2:
        warnings.append(f"connections that open while the agent is down raise no events; {mend}")
    unseen = [table for table in ("iptables", "ip6tables") if not _bridges_call(table)]
    if unseen:
        settings = " ".join(f"net.bridge.bridge-nf-call-{table}=1" for table in unseen)
        what = "traffic" if len(unseen) == 2 else "IPv6" if unseen == ["ip6tables"] else "IPv4"
        mend = f"run `modprobe br_netfilter` and `sysctl {settings}`"
        fault = f"bridged {what} does not reach Netfilter; {mend}"
        if len(unseen) == 2:
            raise HostError(fault)
        warnings.append(fault)
    return warnings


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
        said = " ".join((done.stderr or done.stdout).split())
        raise HostError(f"{name} failed: {printable(said)[:1000]}")
    return done.stdout


def _bridges_call(table: str) -> bool:
    if (everywhere := _sysctl(f"net.bridge.bridge-nf-call-{table}")) is None:
        return False
    own_settings = Path("/sys/class/net").glob(f"*/bridge/nf_call_{table}")
    return bool(everywhere) or any(int(path.read_text()) for path in own_settings)


def _sysctl(name: str) -> int | None:
    try:
        return int((_SYSCTL / name.replace(".", "/")).read_text())
    except FileNotFoundError:
        return None
