"""Route each slot of a firewall cluster to its member, and each aggregate to its ports.

Slots belong to shards, and each shard has one OpenFlow group for each direction. So a
standby takes over with one change, and slots move only when the number of shards does.
"""

from collections.abc import Callable, Collection, Container, Mapping

from spillway.backends.openflow.actions import Aggregate, Group, GroupPorts, Output, Outputs, Via
from spillway.backends.openflow.default_paths import ingress_paths
from spillway.model.links import Direction
from spillway.model.slots import SlotAssignment
from spillway.model.topology import DomainConfig

# The top byte of a group's id, "S" or "T", tells ours from other programs'.
_GROUP_MARK, _AGGREGATE_MARK = 0x53, 0x54


def group_of(domain: DomainConfig, shard: int, direction: Direction) -> Group:
    return Group(
        _GROUP_MARK << 24 | _wan_port(domain) << 8 | shard << 1 | (direction is Direction.IN)
    )


def _wan_port(domain: DomainConfig) -> int:
    return domain.cabling[0].wan.ports[0]


def aggregate_groups(domain: DomainConfig) -> dict[int, tuple[int, ...]]:
    """Return the members of each link aggregate, by the id of its select group."""
    aggregates = (side.ports for _, _, side in domain.sides() if side.ports[1:])
    return {_AGGREGATE_MARK << 24 | ports[0]: ports for ports in aggregates}


def aggregate_routes(
    domain: DomainConfig, is_up: Callable[[int], bool], *, groups: bool
) -> dict[Output, Outputs]:
    """Return what each `Aggregate` stands for: its group, or else its first member that is up."""
    return {
        Aggregate(ports): (Group(group) if groups else next(filter(is_up, ports), ports[0]),)
        for group, ports in aggregate_groups(domain).items()
    }


def group_conflict(
    domains: Collection[DomainConfig],
    groups: Mapping[int, GroupPorts | None],
    ports: Collection[int],
) -> str | None:
    """Return why these domains cannot use groups on a switch that has `groups`, each with its port.

    A group with one of our ids is another program's, unless it leads to one of our `ports`.
    """
    for domain in domains:
        needed: Container[int] = aggregate_groups(domain)
        if domain.cluster:
            if _wan_port(domain) > 0xFFFF:
                return f"port {_wan_port(domain)} is too high to be part of a group's id"
            first = group_of(domain, 0, Direction.OUT).id
            needed = range(first, first + 256)
        for group, found in groups.items():
            if group in needed and (found[0] if isinstance(found, tuple) else found) not in ports:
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


def routes(slots: SlotAssignment, domain: DomainConfig, *, groups: bool) -> dict[Output, Outputs]:
    """Return the real outputs that each `Via` of a domain's entries stands for."""
    assert domain.cluster is not None
    into, found = member_ports(slots, domain), dict[Output, Outputs]()
    for host in (None, *(slot.network_address for slot in domain.slots)):
        for path in ingress_paths(domain, host):
            [via], direction = path.onward, path.direction
            assert isinstance(via, Via)
            if not slots.shards:
                found[via] = path.direct if domain.cluster.when_all_fail == "open" else ()
            else:
                shard = slots.shards[via.slot or 0]
                found[via] = (
                    group_of(domain, shard, direction) if groups else into[shard, direction],
                )
    return found
