"""`GET /metrics`, for Prometheus."""

from collections.abc import Iterator

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.registry import Collector

from spillway.api.status import Status
from spillway.core.membership import State
from spillway.server.declare import READERS, Call, route


class _Clusters(Collector):
    def __init__(self, status: Status) -> None:
        self._clusters = {d.name: d.cluster for d in status.domains if d.cluster}

    def collect(self) -> Iterator[Gauge]:
        need = Gauge(
            "spillway_cluster_members_needed",
            "How many more active members the sustained load needs; negative for fewer.",
            labels=["domain"],
        )
        members = Gauge(
            "spillway_cluster_members", "Members in each state.", labels=["domain", "state"]
        )
        rate = Gauge(
            "spillway_member_bits_per_second", "What a member passes.", labels=["domain", "member"]
        )
        for domain, cluster in self._clusters.items():
            need.add_metric([domain], cluster.need)
            for state in State:
                members.add_metric([domain, state], sum(m.state == state for m in cluster.members))
            for member in cluster.members:
                rate.add_metric([domain, member.name], member.rate)
        yield from (need, members, rate)


@route("GET", "/metrics", roles=READERS, media=["text/plain"])
async def get_metrics(call: Call) -> web.Response:
    """Give the metrics, for Prometheus."""
    body = generate_latest(_Clusters(call.controller.status()))
    return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})
