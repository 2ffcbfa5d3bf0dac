"""Reads the controller's metrics and health routes, as a monitor does."""

import json

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from spillway.api.client import DEFAULT_URL
from spillway.http.monitoring import GAUGES
from support import sites

ONLY_WITH_ETCD = {f"spillway_{name}" for name, (_, text) in GAUGES.items() if "[etcd]" in text}


async def get(path, client=None):
    headers = {"Authorization": f"Bearer {sites.token_of(client)}"} if client else {}
    async with aiohttp.request("GET", DEFAULT_URL + path, headers=headers) as response:
        return response.status, await response.text()


async def scrape(client="viewer"):
    families = text_string_to_metric_families((await get("/metrics", client))[1])
    return [sample for family in families for sample in family.samples]


def total(samples, name, **labels):
    named = (s for s in samples if s.name == f"spillway_{name}")
    return sum(s.value for s in named if labels.items() <= s.labels.items())


async def unready():
    """Return the parts for which `/readyz` fails."""
    status, text = await get("/readyz")
    parts = {name for name, works in json.loads(text).items() if not works}
    assert (status, "ready" in parts) == ((503, True) if parts else (200, False))
    return parts - {"ready"}
