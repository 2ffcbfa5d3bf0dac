"""The metrics that count events. They belong to the process, so a reload does not reset them."""

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.metrics import disable_created_metrics

disable_created_metrics()  # type: ignore[no-untyped-call]
REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)

REQUESTS = Counter(
    "spillway_requests",
    "Requests for a new shunt, by outcome: installed, or the code of the refusal.",
    ["client", "action", "outcome"],
    registry=REGISTRY,
)
INSTALL_SECONDS = Histogram(
    "spillway_install_seconds",
    "From a request until the switch has confirmed the shunt and it is stored.",
    buckets=(0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5),
    registry=REGISTRY,
)
STORE_ERRORS = Counter(
    "spillway_store_errors", "Reads and writes of the store that failed.", registry=REGISTRY
)
TASK_FAILURES = Counter(
    "spillway_task_failures", "Background tasks and callbacks that failed.", registry=REGISTRY
)
RELOADS = Counter("spillway_reloads", "Reloads, by outcome.", ["outcome"], registry=REGISTRY)
for _outcome in ("done", "failed"):
    RELOADS.labels(_outcome)
