"""`GET /metrics`, for Prometheus. A label's value is a name in the config, or of a fixed set."""

from collections.abc import Iterator

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from spillway.api.status import ClusterStatus, DomainStatus, SwitchStatus
from spillway.app.controller import Controller
from spillway.config.clients import Role
from spillway.firewalls import membership
from spillway.http.declare import READERS, Call, route
from spillway.http.scope import Scope
from spillway.sensors import health
from spillway.util import metrics as tally

_SWITCH_STATES = ("disconnected", "disputed", "reconciling", "degraded", "ready")

# By name, less `spillway_`: the labels, and the help.
GAUGES = {
    "build_info": ("version", "Always 1."),
    "last_reload_failed": ("", "1 while the config in force is older than a reload that failed."),
    "store_unsaved_changes": ("", "Changes that are in force, but that the store still lacks."),
    "store_failing": ("", "1 while the store cannot be written."),
    "failed_tasks": ("", "Kinds of background work that have failed, and not worked since."),
    "holds": ("", "Operators' holds in force."),
    "client_streams": ("client role", "A client's open streams."),
    "switch_state": ("switch state", "1 for the state that a switch is in."),
    "table_entries": ("switch", "Our entries in a switch's table."),
    "table_foreign_entries": ("switch", "Others' entries in it."),
    "table_rival_entries": ("switch", "Those of them that can take packets from ours."),
    "table_max_entries": ("switch", "The size of its table."),
    "shunts": ("domain action", "Live shunts."),
    "domain_problem": ("domain", "1 while status shows a problem with a domain or its cluster."),
    "domain_observe_only": ("domain", "1 if a domain installs no shunts."),
    "agent_connected": ("domain agent", "1 while a firewall's agent is connected."),
    "sensor_group_state": ("domain group state", "1 for the state that a sensor group is in."),
    "sensor_group_bits_per_second": ("domain group", "What is copied to a sensor group."),
    "sensor_group_capacity_bits_per_second": ("domain group", "What it can take."),
    "sensor_load_ratio": ("domain sensor", "The load that a sensor has lately reported."),
    "sensor_dropped_ratio": ("domain sensor", "The share of packets that it says it dropped."),
    "cluster_members_needed": (
        "domain",
        "How many more active members the sustained load needs; negative for fewer.",
    ),
    "cluster_members": ("domain state", "Members in each state."),
    "member_bits_per_second": ("domain member", "What a member passes."),
}

# A gauge, its labels' values, and its own. None is for what is not known.
Sample = tuple[str, tuple[str, ...], float | None]


class _Snapshot(Collector):
    def __init__(self, controller: Controller, scope: Scope) -> None:
        self._controller = controller
        self._scope = scope

    def collect(self) -> Iterator[Metric]:
        gauges = {
            name: GaugeMetricFamily(f"spillway_{name}", meaning, labels=labels.split())
            for name, (labels, meaning) in GAUGES.items()
        }
        for name, labels, value in _of_controller(self._controller, self._scope):
            if value is not None:
                gauges[name].add_metric(labels, value)
        yield from gauges.values()
        for counted in tally.REGISTRY.collect():
            if not self._scope.is_whole:
                # A client's counts are of all its domains together.
                counted.samples = [
                    sample
                    for sample in counted.samples
                    if "client" not in sample.labels
                    or self._scope.has_all_of_client(sample.labels["client"])
                ]
            yield counted


def _of_controller(controller: Controller, scope: Scope) -> Iterator[Sample]:
    status = scope.status(controller.status())
    yield "build_info", (status.version,), 1
    yield "last_reload_failed", (), status.reload_problem is not None
    yield "store_unsaved_changes", (), controller.store.unsaved
    yield "store_failing", (), status.store_problem is not None
    yield "failed_tasks", (), len(status.faults)
    yield "holds", (), len(status.holds)
    for name, client in controller.config.clients.items():
        if client.role in (Role.CLIENT, Role.REPORTER) and scope.meets(name):
            yield "client_streams", (name, client.role), status.streams.get(name, 0)
    for switch in status.switches:
        yield from _of_switch(switch)
    for domain in status.domains:
        yield from _of_domain(domain)
        if domain.cluster:
            yield from _of_cluster(domain.name, domain.cluster)


def _of_switch(switch: SwitchStatus) -> Iterator[Sample]:
    for state in _SWITCH_STATES:
        yield "switch_state", (switch.name, state), switch.state == state
    yield "table_entries", (switch.name,), switch.entries
    yield "table_foreign_entries", (switch.name,), switch.foreign_entries
    yield "table_rival_entries", (switch.name,), switch.rival_entries
    yield "table_max_entries", (switch.name,), switch.max_entries


def _of_domain(domain: DomainStatus) -> Iterator[Sample]:
    name = domain.name
    for action, count in domain.shunts.items():
        yield "shunts", (name, action), count
    problem = domain.problem or (domain.cluster and domain.cluster.problem)
    yield "domain_problem", (name,), bool(problem)
    yield "domain_observe_only", (name,), domain.observe_only
    for agent, connected in domain.agents.items():
        yield "agent_connected", (name, agent), connected
    for group in domain.groups:
        for state in health.State:
            yield "sensor_group_state", (name, group.name, state), group.state == state
        yield "sensor_group_bits_per_second", (name, group.name), group.rate
        yield "sensor_group_capacity_bits_per_second", (name, group.name), group.capacity
        for sensor in group.sensors:
            yield "sensor_load_ratio", (name, sensor.name), sensor.load
            yield "sensor_dropped_ratio", (name, sensor.name), sensor.dropped


def _of_cluster(domain: str, cluster: ClusterStatus) -> Iterator[Sample]:
    yield "cluster_members_needed", (domain,), cluster.need
    for state in membership.State:
        yield "cluster_members", (domain, state), sum(m.state == state for m in cluster.members)
    for member in cluster.members:
        yield "member_bits_per_second", (domain, member.name), member.rate


@route("GET", "/metrics", roles=READERS, media=["text/plain"])
async def get_metrics(call: Call) -> web.Response:
    """Give the metrics, for Prometheus."""
    body = generate_latest(_Snapshot(call.controller, call.scope))
    return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})
