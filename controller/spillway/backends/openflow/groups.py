"""Route each slot of a firewall cluster to its member.

Slots belong to shards, and each shard has one OpenFlow group for each direction. So a
standby takes over with one change, and slots move only when the number of shards does.
"""

from collections.abc import Collection, Mapping

from spillway.backends.openflow.default_paths import ingress_paths
from spillway.backends.openflow.entries import Direction, Group, Output, Via
from spillway.model.slots import SlotAssignment
from spillway.model.topology import DomainConfig

# The top byte of a group's id, "S", tells ours from other programs'.
_GROUP_MARK = 0x53


def group_of(domain: DomainConfig, shard: int, direction: Direction) -> Group:
    return Group(
        _GROUP_MARK << 24 | (domain.wan_port or 0) << 8 | shard << 1 | (direction is Direction.IN)
    )


def group_conflict(
    domains: Collection[DomainConfig], groups: Mapping[int, int | None], ports: Collection[int]
) -> str | None:
    """Return why these domains cannot use groups on a switch that has `groups`, each with its port.

    A group with one of our ids is another program's, unless it leads to one of our `ports`.
    """
    for domain in (each for each in domains if each.cluster):
        if (domain.wan_port or 0) > 0xFFFF:
            return f"port {domain.wan_port} is too high to be part of a group's id"
        first = group_of(domain, 0, Direction.OUT).id
        for group, port in groups.items():
            if first <= group <= first | 0xFF and port not in ports:
                return f"group {group} seems to be another program's; delete it if it is not"
    return None


def member_ports(slots: SlotAssignment, domain: DomainConfig) -> dict[tuple[int, Direction], int]:
    """Return the port by which traffic enters the member in each shard and direction."""
    assert domain.cluster is not None
    members = {shard: domain.cluster.members[name] for shard, name in slots.members.items()}
    return {
        (shard, direction): member.lan_port if direction is Direction.OUT else member.wan_port
        for shard, member in members.items()
        for direction in Direction
    }


def routes(
    slots: SlotAssignment, domain: DomainConfig, *, groups: bool
) -> dict[Via, tuple[Output, ...]]:
    """Return the real outputs that each `Via` of a domain's entries stands for."""
    assert domain.cluster is not None
    into, found = member_ports(slots, domain), dict[Via, tuple[Output, ...]]()
    for host in (None, *(slot.network_address for slot in domain.slots)):
        for _, direction, [via], direct in ingress_paths(domain, host):
            assert isinstance(via, Via)
            if not slots.shards:
                found[via] = direct if domain.cluster.when_all_fail == "open" else ()
            else:
                shard = slots.shards[via.slot or 0]
                found[via] = (
                    group_of(domain, shard, direction) if groups else into[shard, direction],
                )
    return found
