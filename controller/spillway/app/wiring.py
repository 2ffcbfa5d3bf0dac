"""Put a controller together. This is the one place that chooses its back ends and its store."""

from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager

from spillway.app.controller import Controller
from spillway.backends.openflow.backend import OpenFlowBackend, check_room, warm_up
from spillway.backends.xdp.backend import XdpBackend
from spillway.config.load import Site
from spillway.interfaces.store import StateStore
from spillway.model.shunt import ShuntRecord
from spillway.storage.sqlite import open_store
from spillway.util.tasks import Faults


@asynccontextmanager
async def start_controller(site: Site) -> AsyncIterator[Controller]:
    """Run a controller on the site's own store. The caller opens the listeners."""
    for name in site.config.switches:
        check_room(site.config, name)
    with Faults().watching():
        async with (
            open_store(site.store_path) as store,
            running(site, store, await store.active_shunts()) as controller,
        ):
            warm_up(site.config)
            yield controller


@asynccontextmanager
async def running(
    site: Site, store: StateStore, shunts: Collection[ShuntRecord]
) -> AsyncIterator[Controller]:
    controller = Controller(site, store, OpenFlowBackend(site), XdpBackend())
    try:
        await controller.configure(site)
        # This comes before any device can connect, or reconciliation would delete every shunt.
        await controller.shunts.restore(shunts)
        yield controller
    finally:
        await controller.stop()
