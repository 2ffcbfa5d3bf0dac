"""The routes for monitors: health, readiness, and metrics for Prometheus."""

from collections.abc import Iterator
from typing import Annotated

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from pydantic import Field

from spillway.api.standby import ElectionStatus, Health
from spillway.api.status import ClusterStatus, DomainStatus, SwitchStatus
from spillway.api.values import Outbound
from spillway.app.controller import Controller
from spillway.config.clients import Role
from spillway.firewalls import membership
from spillway.http.routing import NO_TOKEN, READERS, Call, Scope, route
from spillway.sensors import health
from spillway.util import metrics


# The health routes need no token, so they must name nothing of the site.
class Readiness(Outbound):
    ready: bool
    """Whether all of the following are true."""
    switches: bool
    """Every switch and every sensor's filter is connected, reconciled and not degraded. On a
    standby, every switch is connected."""
    store: bool
    """The store can be written, and lacks no change."""
    tasks: bool
    """No background work has failed."""
    etcd: Annotated[bool | None, Field(exclude_if=lambda etcd: etcd is None)] = None
    """The controller takes part in the election. It is left out without `[etcd]`."""


@route("GET", "/healthz", roles=NO_TOKEN)
async def get_health(call: Call) -> Health:
    """Answer for as long as the controller's event loop runs."""
    controller = call.controller
    role = controller.standby.candidacy(leads=controller.leads) if controller.standby else None
    return Health(alive=True, ready=_readiness(controller).ready, election=role)


@route("GET", "/readyz", roles=NO_TOKEN, otherwise=(503, "ready"))
async def get_readiness(call: Call) -> Readiness:
    """Say whether the switches, the store and the background tasks all work."""
    return _readiness(call.controller)


def _readiness(controller: Controller) -> Readiness:
    store, tasks = controller.store.problem is None, not controller.faults.current()
    if controller.leads:
        filters = (each for name in controller.domains for each in controller.filters.status(name))
        switches = all(switch.state == "ready" for switch in controller.backend.status())
        switches &= all(each.state == "ready" for each in filters)
    else:
        switches = len(controller.backend.connected()) == len(controller.config.switches)
    etcd = controller.standby.takes_part if controller.standby else None
    ready = switches and store and tasks and etcd is not False
    return Readiness(ready=ready, switches=switches, store=store, tasks=tasks, etcd=etcd)


_SWITCH_STATES = ("disconnected", "disputed", "reconciling", "degraded", "ready")

# The labels and the help of each gauge, by its name without `spillway_`. A label's value must be a
# name in the config or one of a fixed set, so that the number of series is bounded.
GAUGES = {
    "build_info": ("version", "Always 1. The label has the controller's version."),
    "last_reload_failed": ("", "1 while the config in force is older than a reload that failed."),
    "store_unsaved_changes": ("", "Changes that are in force, but that the store still lacks."),
    "store_failing": ("", "1 while the store cannot be written."),
    "failed_tasks": ("", "Kinds of background work that have failed, and not worked since."),
    "leader": ("controller", "With `[etcd]`: 1 for the leader, among the running controllers."),
    "leading": ("", "With `[etcd]`: 1 while this controller leads."),
    "etcd_failing": ("", "With `[etcd]`: 1 while this controller cannot use etcd."),
    "standbys_ready": ("", "With `[etcd]`: the standbys that have no problem."),
    "holds": ("", "Operators' holds in force."),
    "client_streams": ("client role", "A client's open streams."),
    "switch_state": ("switch state", "1 for the state that a switch is in."),
    "table_entries": ("switch", "The controller's entries in a switch's table."),
    "table_foreign_entries": ("switch", "Entries that others have put in a switch's table."),
    "table_rival_entries": ("switch", "Foreign entries that can take packets from Spillway's."),
    "table_max_entries": ("switch", "The size of a switch's table."),
    "shunts": ("domain action", "Live shunts."),
    "domain_problem": ("domain", "1 while status shows a problem with a domain or its cluster."),
    "domain_observe_only": ("domain", "1 if a domain installs no shunts."),
    "agent_connected": ("domain agent", "1 while a firewall's agent is connected."),
    "filter_ready": ("domain sensor", "1 while a sensor's agent is connected and reconciled."),
    "filter_entries": ("domain sensor", "The entries in a sensor's filter."),
    "filter_passed_bits_per_second": ("domain sensor", "The traffic that a filter passes to Zeek."),
    "filter_dropped_bits_per_second": ("domain sensor", "The traffic that it keeps from Zeek."),
    "sensor_group_state": ("domain group state", "1 for the state that a sensor group is in."),
    "sensor_group_bits_per_second": ("domain group", "The traffic copied to a sensor group."),
    "sensor_group_capacity_bits_per_second": ("domain group", "A sensor group's capacity."),
    "sensor_load_ratio": ("domain sensor", "The load that a sensor has lately reported."),
    "sensor_dropped_ratio": ("domain sensor", "The share of packets that a sensor has lost."),
    "cluster_members_needed": (
        "domain",
        "How many more active members the sustained load needs; negative for fewer.",
    ),
    "cluster_members": ("domain state", "A firewall cluster's members in each state."),
    "member_bits_per_second": ("domain member", "The traffic that a cluster's member passes."),
}

# A gauge's name, its labels' values, and its value, which is None if it is not known.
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
        for counted in metrics.REGISTRY.collect():
            if not self._scope.is_whole:
                # A client's counters cover all its domains, so the token needs them all.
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
    if status.election:
        yield from _of_election(status.election)
    if not controller.leads:
        return
    yield "holds", (), len(status.holds)
    for name, client in controller.config.clients.items():
        if client.role in (Role.CLIENT, Role.REPORTER) and scope.shares_domain_with(name):
            yield "client_streams", (name, client.role), status.streams.get(name, 0)
    for switch in status.switches:
        yield from _of_switch(switch)
    for domain in status.domains:
        yield from _of_domain(domain)
        if domain.cluster:
            yield from _of_cluster(domain.name, domain.cluster)


def _of_election(election: ElectionStatus) -> Iterator[Sample]:
    yield "leading", (), election.leads
    yield "etcd_failing", (), election.problem is not None
    yield "standbys_ready", (), None if election.problem else len(election.ready_standbys)
    for each in election.controllers:
        yield "leader", (each.name,), each.name == election.leader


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
    for each in domain.filters:
        yield "filter_ready", (name, each.name), each.state == "ready"
        yield "filter_entries", (name, each.name), each.entries
        yield "filter_passed_bits_per_second", (name, each.name), each.passed
        yield "filter_dropped_bits_per_second", (name, each.name), each.dropped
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


@route("GET", "/metrics", roles=READERS, media=["text/plain"], on_standby=True)
async def get_metrics(call: Call) -> web.Response:
    """Return the metrics, for Prometheus."""
    body = generate_latest(_Snapshot(call.controller, call.scope))
    return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})
