"""Records which background work has failed, for status, health and metrics."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic
from typing import Any

from spillway import tally
from spillway.api.status import Fault

log = logging.getLogger(__name__)

# Work that is not tried again shows as failed for this long, unless the like of it succeeds.
SHOWN_FOR = 600.0
MAX_FAULTS = 256
_MAX_ERROR = 300


class Faults:
    """It is the loop's exception handler, so it also hears of every callback that raises."""

    def __init__(self) -> None:
        # By name and domain, each with the monotonic time at which it is forgotten.
        self._faults: dict[tuple[str, str | None], tuple[Fault, float]] = {}

    def __call__(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        error = context.get("exception")
        # A peer that hangs up is no fault of the controller's.
        if error is None or isinstance(error, ConnectionError):
            loop.default_exception_handler(context)
        else:
            self.add(_first_function(error), error)

    @contextmanager
    def watching(self) -> Iterator[None]:
        loop = asyncio.get_running_loop()
        before = loop.get_exception_handler()
        loop.set_exception_handler(self)
        try:
            yield
        finally:
            loop.set_exception_handler(before)

    def add(
        self, name: str, error: BaseException, domain: str | None = None, *, retried: bool = False
    ) -> None:
        """What is `retried` stays until it is cleared."""
        where = f" of domain {domain}" if domain else ""
        log.error("background work failed: %s%s", name, where, exc_info=error)
        tally.TASK_FAILURES.inc()
        old = next((f for f in self.current() if (f.name, f.domain) == (name, domain)), None)
        if old is None and len(self._faults) >= MAX_FAULTS:
            return
        fault = Fault(
            name=name,
            domain=domain,
            error=repr(error)[:_MAX_ERROR],
            since=old.since if old else time.time(),
            failures=old.failures + 1 if old else 1,
            retried=retried,
        )
        self._faults[name, domain] = fault, float("inf") if retried else monotonic() + SHOWN_FOR

    def clear(self, name: str, domain: str | None = None) -> None:
        self._faults.pop((name, domain), None)

    def let_lapse(self, name: str, domain: str | None) -> None:
        if found := self._faults.get((name, domain)):
            self._faults[name, domain] = found[0], monotonic() + SHOWN_FOR

    def current(self) -> list[Fault]:
        now = monotonic()
        self._faults = {key: each for key, each in self._faults.items() if each[1] > now}
        return [fault for fault, _ in self._faults.values()]


def faults_of_loop() -> Faults:
    """Those of the controller that runs in this loop. Without one, a fault is only logged."""
    handler = asyncio.get_running_loop().get_exception_handler()
    return handler if isinstance(handler, Faults) else Faults()


def _first_function(error: BaseException) -> str:
    """The name of the callback or the task that raised it."""
    trace = error.__traceback__
    while trace is not None:
        if not trace.tb_frame.f_globals.get("__name__", "").startswith("asyncio."):
            return trace.tb_frame.f_code.co_qualname
        trace = trace.tb_next
    return "a callback"
