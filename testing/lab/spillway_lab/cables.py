"""Create and configure network interfaces. A `host` of None is the switch's own namespace."""

from collections.abc import Sequence

from spillway_lab.processes import run

MTU = 9000


def ip(host: str | None, *commands: str, options: Sequence[str] = ()) -> None:
    run("ip", *options, "-batch", "-", host=host, stdin="\n".join(commands))


def sysctl(host: str | None, settings: dict[str, object]) -> None:
    run("sysctl", "-qw", *(f"{key}={value}" for key, value in settings.items()), host=host)


def cable(port: str, far_end: str, host: str | None) -> None:
    """Connect a port of the switch to an interface on `host`, with a veth pair."""
    where = f"netns {host}" if host else ""
    ip(None, f"link add {port} up mtu {MTU} type veth peer name {far_end} mtu {MTU} {where}")
    ip(host, f"link set {far_end} up")
    # The userspace datapath neither computes checksums nor splits oversized segments.
    run("ethtool", "--offload", far_end, "tx", "off", host=host)
