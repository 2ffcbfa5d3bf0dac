"""Check that the machine has what the lab needs.

This imports only the standard library, because `make` runs it before it installs anything.
"""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ZEEK_INSTALL_PAGE = "https://docs.zeek.org/en/current/install.html"
OLDEST_ZEEK = (8, 0)

DEBIAN_PACKAGES = {
    "conntrack": "conntrack",
    "conntrackd": "conntrackd",
    "ethtool": "ethtool",
    "globus-gridftp-server": "globus-gridftp-server-progs",
    "globus-url-copy": "globus-gass-copy-progs",
    "git": "git",
    "ip": "iproute2",
    "iperf3": "iperf3",
    "iptables": "iptables",
    "nft": "nftables",
    "openssl": "openssl",
    "ovs-vswitchd": "openvswitch-switch",
    "ping": "iputils-ping",
    "setpriv": "util-linux",
    "sysctl": "procps",
    "unshare": "util-linux",
}
# `spillway bench coverage` needs these too. None of them starts a service when it is installed.
COVERAGE_PACKAGES = {
    "curl": "curl",
    "dropbear": "dropbear-bin",
    "rclone": "rclone",
    "scp": "openssh-client",
    "/usr/lib/sftp-server": "openssh-sftp-server",
    "xrdcp": "xrootd-client",
    "xrootd": "xrootd-server",
}
# A lab with a standby needs these too. `make` unpacks them, since the package would start a server.
ETCD_PACKAGES = {"etcd": "etcd-server", "etcdctl": "etcd-client"}


class LabError(Exception):
    """The lab cannot start or go on. The message is for the user."""


def search_path() -> str:
    """Return PATH, extended by the usual folders of system programs, of Zeek and of Python."""
    extra = ["/usr/sbin", "/sbin", "/opt/zeek/bin", "/usr/local/zeek/bin"]
    extra.append(str(Path(sys.executable).parent))
    return os.pathsep.join([os.environ.get("PATH", os.defpath), *extra])


def missing_packages(wanted: dict[str, str] = DEBIAN_PACKAGES) -> list[str]:
    path = search_path()
    return sorted({p for name, p in wanted.items() if not shutil.which(name, path=path)})


def check_machine(wanted: dict[str, str] = DEBIAN_PACKAGES) -> None:
    if sys.platform != "linux":
        raise LabError("the lab needs Linux")
    if missing := missing_packages(wanted):
        raise LabError(f"the lab needs more programs: apt-get install {' '.join(missing)}")
    if os.geteuid() != 0:
        raise LabError("the lab needs root, to make its private namespaces; use sudo")


def find_zeek() -> Path:
    zeek = shutil.which("zeek", path=search_path())
    if zeek is None:
        raise LabError(
            "Zeek is not on PATH, in /opt/zeek or in /usr/local/zeek. "
            f"Install Zeek 8.0 or later: {ZEEK_INSTALL_PAGE}"
        )
    result = subprocess.run([zeek, "--version"], capture_output=True, text=True, check=False)
    version = re.search(r"version (\d+)\.(\d+)", result.stdout)
    if version is None or (int(version[1]), int(version[2])) < OLDEST_ZEEK:
        found = (result.stdout or result.stderr).strip()
        raise LabError(f"Zeek 8.0 or later is needed, but found: {found}. See {ZEEK_INSTALL_PAGE}")
    return Path(zeek)


if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("Spillway needs Python 3.11 or later; name one as in `make PYTHON=python3.11`")
    venv = f"python3.{sys.version_info.minor}-venv"
    print(*missing_packages(), *[] if importlib.util.find_spec("ensurepip") else [venv])
