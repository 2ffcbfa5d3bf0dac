"""Start the controller's parts in order, and stop them in reverse."""

import asyncio
import gc
import logging
import os
import signal
from collections.abc import AsyncIterator, Awaitable
from contextlib import AsyncExitStack, asynccontextmanager

from aiohttp import web

from spillway.config.load import Site
from spillway.config.units import Listen
from spillway.controller import Controller
from spillway.openflow.listener import Listener
from spillway.scipass.app import scipass_app
from spillway.server.app import make_app
from spillway.server.runner import Runner
from spillway.store import Store
from spillway.tasks import Tasks

log = logging.getLogger(__name__)


class CannotListen(Exception):
    pass


@asynccontextmanager
async def running(site: Site) -> AsyncIterator[Controller]:
    config = site.config
    async with AsyncExitStack() as stack:
        store = Store(site.store_path)
        stack.callback(store.close)
        controller = Controller(site, store)
        # Before any switch can connect: reconciling without them would delete every shunt.
        controller.shunts.restore()
        stack.push_async_callback(controller.shunts.stop)

        listener = Listener(config.openflow, controller.switches.values(), controller)
        await _listen("openflow.listen", config.openflow.listen, listener.start())
        stack.push_async_callback(listener.stop)

        await _serve(stack, "api.listen", config.api.listen, make_app(controller))
        if config.scipass.enabled:
            await _serve(stack, "scipass.listen", config.scipass.listen, scipass_app(controller))
            log.info("SciPass routes on %s", config.scipass.listen)

        tasks = Tasks()
        tasks.start(controller.keep_checkpoints())
        for balancer in controller.balancers.values():
            tasks.start(balancer.run())
        for cluster in controller.clusters.values():
            tasks.start(cluster.run())
        stack.push_async_callback(tasks.cancel)
        log.info(
            "OpenFlow on %s, API on %s, %d shunts restored",
            config.openflow.listen,
            config.api.listen,
            len(controller.shunts.live),
        )
        yield controller


async def run(site: Site) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with running(site):
        # A full collection would walk all that start-up made, and hold every request meanwhile.
        gc.freeze()
        await stop.wait()


async def _serve(stack: AsyncExitStack, key: str, address: Listen, app: web.Application) -> None:
    runner = Runner(app)
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    await _listen(key, address, web.TCPSite(runner, str(address.host), address.port).start())


async def _listen(key: str, address: Listen, start: Awaitable[None]) -> None:
    try:
        await start
    except OSError as error:
        why = os.strerror(error.errno) if error.errno else error
        raise CannotListen(f"{key}: cannot listen on {address}: {why}") from None
    if not address.host.is_loopback:
        log.warning("%s: %s is beyond loopback, and is not encrypted", key, address)
