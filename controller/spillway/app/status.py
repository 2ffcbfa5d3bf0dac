"""How a domain and its sensors stand."""

from collections import Counter
from time import monotonic

from spillway.api.messages import Action
from spillway.api.status import DomainStatus, GroupStatus, Oversized, SensorStatus
from spillway.backends.openflow.default_paths import outside_entries
from spillway.backends.openflow.domain_rates import path_rates
from spillway.firewalls.cluster import ClusterManager
from spillway.firewalls.handback import FirewallHandback
from spillway.firewalls.status import cluster_status
from spillway.sensors.balancer import Balancer
from spillway.sensors.health import State


def domain_status(
    balancer: Balancer,
    counts: Counter[Action],
    way_back: FirewallHandback,
    cluster: ClusterManager | None,
) -> DomainStatus:
    domain, balance, now = balancer.domain, balancer.balance, monotonic()
    assignment, default_group = balancer.sight.coverage
    prefixes: dict[str, list[str]] = {name: [] for name in domain.sensor_groups}
    for prefix, group in assignment.pieces:
        prefixes.get(group, []).append(str(prefix))
    rates = balance.rates()
    groups = [_group(balancer, name, rates.get(name, 0.0), now) for name in domain.sensor_groups]
    table = balancer.switch.table
    counters, ways = table.rates, table.traffic.rates() if balancer.switch.ready else None
    return DomainStatus(
        name=balancer.name,
        switch=domain.switch,
        mode=domain.mode,
        problem=_cut_links(balancer) or _sensor_problem(balancer, groups),
        observe_only=domain.observe_only,
        early_bypass=domain.early_bypass and balancer.switch.able.tcp_flags,
        assignment=prefixes,
        max_prefixes=domain.budget,
        groups=groups,
        oversized=[
            Oversized(prefix=str(part.prefix), group=part.group, rate=part.rate)
            for part in balance.oversized(domain)
        ],
        default_group=default_group or None,
        outside_bytes=sum(counters.count(e.cookie) for e in outside_entries(domain, default_group)),
        shunts={action: counts[action] for action in Action},
        standing_bypasses=balancer.standing.status(),
        agents=way_back.agents(),
        return_warning=way_back.warning(),
        cluster=cluster_status(cluster) if cluster else None,
        rates=None if ways is None else path_rates(domain, ways, table.groups),
    )


def _group(balancer: Balancer, name: str, rate: float, now: float) -> GroupStatus:
    health, config = balancer.health, balancer.domain.sensor_groups[name]
    state = health.state(name, now)
    filling = state is State.UP and balancer.balance.warmth.get(name, 0.0) < 1
    sensors = []
    for sensor, port in config.sensors.items():
        load = health.load_of(sensor, now)
        sensors.append(
            SensorStatus(
                name=sensor,
                port=port,
                state=health.sensor_state(sensor, now),
                load=load.load if load else None,
                dropped=load.dropped if load else None,
            )
        )
    return GroupStatus(
        name=name,
        state=State.FILLING if filling else state,
        capacity=config.capacity,
        rate=rate,
        sensors=sensors,
    )


def _cut_links(balancer: Balancer) -> str | None:
    """Those that nothing stands in for. Sensors and members have states of their own."""
    cut = [
        f"{port} ({key})"
        for key, port in balancer.domain.ports()
        if not key.startswith(("sensor_groups.", "cluster.")) and balancer.switch.port_is_down(port)
    ]
    return f"these ports are down: {', '.join(cut)}" if cut else None


def _sensor_problem(balancer: Balancer, groups: list[GroupStatus]) -> str | None:
    balance = balancer.balance
    sensors = [s for group in groups if group.name in balance.warmth for s in group.sensors]
    if groups and not any(sensor.state == State.UP for sensor in sensors):
        faults = sorted({s.state for s in sensors} or {group.state for group in groups})
        goes_on = "; forwarding goes on" if balancer.domain.forwards else ""
        return f"no sensor is left: all are {' or '.join(faults)}{goes_on}"
    if balancer.refusal:
        return balancer.refusal
    if quiet := [sensor.name for sensor in sensors if sensor.state == State.SILENT]:
        return f"these sensors keep their traffic, but no longer report: {', '.join(quiet)}"
    rooms = balance.rooms(balancer.domain)
    if overloaded := [name for name, rate in balance.rates().items() if rate > rooms[name].ceiling]:
        return f"more traffic than these groups can take: {', '.join(overloaded)}"
    return None
