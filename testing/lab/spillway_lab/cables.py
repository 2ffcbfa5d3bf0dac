"""Making interfaces, on the lab's hosts and beside the switch."""

from spillway_lab.processes import run

MTU = 9000


def ip(host: str | None, *commands: str) -> None:
    run("ip", "-batch", "-", host=host, stdin="\n".join(commands))


def sysctl(host: str | None, settings: dict[str, object]) -> None:
    run("sysctl", "-qw", *(f"{key}={value}" for key, value in settings.items()), host=host)


def cable(port: str, far_end: str, host: str | None) -> None:
    where = f"netns {host}" if host else ""
    ip(None, f"link add {port} up mtu {MTU} type veth peer name {far_end} mtu {MTU} {where}")
    ip(host, f"link set {far_end} up")
    # The userspace datapath neither fills in checksums nor cuts oversized segments.
    run("ethtool", "--offload", far_end, "tx", "off", host=host)
