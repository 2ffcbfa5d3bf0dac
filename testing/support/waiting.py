"""Waits for a condition without blocking the event loop."""

import asyncio
import inspect
import time


async def eventually(condition, timeout=20.0):
    """Return the first true value of a function, which may be async."""
    start = time.monotonic()
    while True:
        value = condition()
        if inspect.isawaitable(value):
            value = await value
        if value:
            return value
        waited = time.monotonic() - start
        assert waited < timeout, f"waited {timeout} s for {inspect.getsource(condition)}"
        # A long wait polls less often, which leaves the processor to the other tests.
        await asyncio.sleep(max(0.02, min(waited / 20, 0.1)))
