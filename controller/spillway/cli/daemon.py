"""Start the controller's parts in order, replace them on a reload, and stop them in reverse."""

import asyncio
import gc
import logging
import signal
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path

from spillway.api.settings import ConfigError
from spillway.app.controller import Controller
from spillway.app.listeners import CannotListen, Listeners
from spillway.backends.openflow.listener import Listener
from spillway.backends.openflow.warm_up import warm_up
from spillway.config.load import Site, load
from spillway.http.app import make_app
from spillway.http.channel import CHANNELS
from spillway.http.runner import Runner
from spillway.interfaces.store import StoreError
from spillway.scipass.app import scipass_app
from spillway.shunts import succession
from spillway.shunts.drafts import Draft
from spillway.storage.database import Store
from spillway.util import metrics
from spillway.util.tasks import Faults, Tasks

log = logging.getLogger(__name__)

# How long a reload waits for the changes that are under way, before it gives up.
QUIET_TIMEOUT = 15.0
# How long requests wait afterwards for the switches, rather than be refused.
_SETTLE_TIMEOUT = 1.5
# In collections of the middle generation, so about two million objects. A full one walks every
# live shunt, and Python would start one whenever there are a quarter more of them.
_FULL_COLLECTION_EVERY = 250


class Daemon:
    """Made by `serving`."""

    def __init__(self, site: Site, store: Store) -> None:
        self.controller = controller = Controller(site, store)
        # Before any switch can connect: reconciling without them would delete every shunt.
        controller.restore()
        self._listener = Listener(site, controller.switches.values(), controller)
        self._runners = {
            "api": Runner(make_app(controller)),
            "scipass": Runner(scipass_app(controller)),
        }
        self._tasks = Tasks()

    async def start(self, stack: AsyncExitStack) -> None:
        controller = self.controller
        stack.push_async_callback(lambda: controller.shunts.stop())
        stack.push_async_callback(self._listener.stop)
        for runner in self._runners.values():
            await runner.setup()
            stack.push_async_callback(runner.cleanup)
        servers = {name: runner.server for name, runner in self._runners.items() if runner.server}
        self._doors = Listeners({**servers, "openflow": self._listener.protocol})
        stack.push_async_callback(self._doors.close)
        self._doors.open(controller.site.endpoints)
        stack.push_async_callback(self._tasks.cancel)
        self._begin("restored")

    async def reload(self, path: Path) -> bool:
        """Take up the config in this file, or keep the present one whole. Say which."""
        problem = None
        try:
            await self._move_to(await asyncio.to_thread(load, path))
        except ConfigError as error:
            problem = str(error)
        except (CannotListen, StoreError) as error:
            problem = f"{path}: {error}"
        except Exception as error:
            log.exception("a reload has met a fault in the controller")
            problem = f"{path}: a fault in the controller: {error!r}"
        self.controller.note_reload(problem)
        metrics.RELOADS.labels("failed" if problem else "done").inc()
        return problem is None

    async def _move_to(self, site: Site) -> None:
        controller, before = self.controller, self.controller.site
        if site.store_path.resolve() != before.store_path.resolve():
            raise StoreError("store.path: only a restart can change this")
        tables = {switch.dpid: switch.table for switch in before.config.switches.values()}
        for name, switch in site.config.switches.items():
            if tables.get(switch.dpid, switch.table) != switch.table:
                raise StoreError(f"switches.{name}.table: only a restart can change this")
        draft, old = controller.draft(site), controller.shunts
        try:
            await draft.catch_up()
            await self._switch_over(site, draft)
        finally:
            await succession.dismantle(draft.new if controller.shunts is old else old)

    async def _switch_over(self, site: Site, draft: Draft) -> None:
        controller, before = self.controller, self.controller.site
        async with controller.gate.shut():
            try:
                async with asyncio.timeout(QUIET_TIMEOUT):
                    await controller.gate.emptied()
                    await draft.catch_up()
                    await controller.shunts.tasks.drain()
            except TimeoutError:
                raise StoreError(
                    f"changes were still under way after {QUIET_TIMEOUT:g} s; reload again"
                ) from None
            succession.check_config(controller.shunts, site, draft)
            self._doors.open(site.endpoints)
            try:
                await succession.end_forbidden(controller.shunts, draft)
                ready = [name for name, switch in controller.switches.items() if switch.ready]
                with _no_collections():
                    controller.rebuild(site, draft)
            except Exception:
                self._doors.open(before.endpoints)
                raise
            # From the rebuild to here nothing may be awaited, or old and new parts would mix.
            self._tasks.abandon()
            self._listener.hand_over(site, controller.switches.values())
            self._dismiss(before, site)
            self._begin("kept")
            with suppress(TimeoutError):
                async with asyncio.timeout(_SETTLE_TIMEOUT):
                    await self._listener.reconciled(ready)

    def _dismiss(self, before: Site, after: Site) -> None:
        """Close the connections that the new config would not have let in as they are."""
        for channel in list(self._runners["api"].app[CHANNELS]):
            channel.review(after)
        for name, runner in self._runners.items():
            old, new = before.endpoints.get(name), after.endpoints.get(name)
            if runner.server and old and (new is None or new.terms != old.terms):
                for connection in runner.server.connections:
                    if connection.transport is not None:
                        connection.transport.abort()

    def _begin(self, fate_of_shunts: str) -> None:
        controller = self.controller
        for job in controller.jobs():
            self._tasks.keep(job)
        places = []
        for name, endpoint in controller.site.endpoints.items():
            places.append(f"{name} on {endpoint.address}{' with TLS' * bool(endpoint.context)}")
            if not (endpoint.context or endpoint.address.host.is_loopback):
                log.warning(
                    "%s.listen: %s is beyond loopback, and is not encrypted", name, endpoint.address
                )
        log.info("%s; %d shunts %s", ", ".join(places), len(controller.shunts.live), fate_of_shunts)


@contextmanager
def _no_collections() -> Iterator[None]:
    """While much is made and nothing freed, they would only hold the loop for longer."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@asynccontextmanager
async def serving(site: Site) -> AsyncIterator[Daemon]:
    async with AsyncExitStack() as stack:
        stack.enter_context(Faults().watching())
        store = Store(site.store_path)
        stack.callback(store.close)
        daemon = Daemon(site, store)
        await daemon.start(stack)
        yield daemon


async def run(path: Path) -> None:
    signals = asyncio.Queue[signal.Signals]()
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    async with serving(load(path)) as daemon:
        warm_up(daemon.controller.config)
        # A full collection would walk all that start-up made, and hold every request meanwhile.
        gc.freeze()
        gc.set_threshold(*gc.get_threshold()[:2], _FULL_COLLECTION_EVERY)
        while await signals.get() is signal.SIGHUP:
            await daemon.reload(path)
