"""Write entries in the syntax of `ovs-ofctl`, which engineers know and Open vSwitch reads."""

from spillway.backends.openflow.actions import (
    CONTROLLER,
    IN_PORT,
    Group,
    GroupPorts,
    Output,
    Rewrite,
)
from spillway.backends.openflow.entries import ETH_ARP, ETH_IP, Entry, Match
from spillway.backends.openflow.packet_in import COPIED_BYTES

_FRAMES = {ETH_ARP: "arp", ETH_IP[4]: "ip", ETH_IP[6]: "ipv6"}
_PROTOCOLS = {
    ("ip", 6): "tcp",
    ("ip", 17): "udp",
    ("ipv6", 6): "tcp6",
    ("ipv6", 17): "udp6",
    ("ipv6", 58): "icmp6",
}
_TAGGED = 0x1000
_MULTICAST = "01:00:00:00:00:00/01:00:00:00:00:00"


def match_text(entry: Entry) -> str:
    return ",".join([f"priority={entry.priority}", *_fields(entry.match)])


def actions_text(entry: Entry) -> str:
    """Write the actions of an entry from a `Table`, which has resolved its outputs."""
    return ",".join(map(_action, entry.outputs)) or "drop"


def group_text(group: int, ports: GroupPorts) -> str:
    return f"group_id={group},type={'indirect' if isinstance(ports, int) else 'select'}"


def buckets_text(ports: GroupPorts) -> list[str]:
    if isinstance(ports, int):
        return [f"output:{ports}"]
    return [f"watch_port:{port},output:{port}" for port in ports]


def _action(action: Output) -> str:
    match action:
        case Group(group):
            return f"group:{group}"
        case Rewrite("push_vlan"):
            return "push_vlan:0x8100"
        case Rewrite(kind, None):
            return kind
        case Rewrite(field, value):
            return f"set_field:{_TAGGED | value if isinstance(value, int) else value}->{field}"
    if action == CONTROLLER:
        return f"CONTROLLER:{COPIED_BYTES}"
    return "IN_PORT" if action == IN_PORT else f"output:{action}"


def _fields(match: Match) -> list[str]:
    kinds = []
    if match.eth_type is not None:
        frame = _FRAMES[match.eth_type]
        kinds.append(frame if match.proto is None else _PROTOCOLS[frame, match.proto])
    family = "ipv6" if match.eth_type == ETH_IP[6] else "nw"
    values = {
        "in_port": match.in_port,
        "dl_dst": _MULTICAST if match.multicast else match.eth_dst,
        "dl_vlan": None if match.vlan is None else match.vlan or "0xffff",
        f"{family}_src": match.src,
        f"{family}_dst": match.dst,
        "tp_src": _port(match.src_port, match.src_port_mask),
        "tp_dst": _port(match.dst_port, match.dst_port_mask),
        "icmpv6_type": match.icmpv6_type,
        "tcp_flags": match.tcp_flags,
    }
    return [*kinds, *(f"{name}={value}" for name, value in values.items() if value is not None)]


def _port(port: int | None, mask: int | None) -> object:
    return port if mask is None else f"{port}/{mask:#x}"
