"""Run jobs side by side. The bridge uses this, so it needs only the standard library."""

import asyncio
from collections.abc import Coroutine
from typing import Any, NoReturn


async def race(*jobs: Coroutine[Any, Any, NoReturn]) -> NoReturn:
    """Run endless jobs until one fails, then stop the others and raise its error."""
    # A `TaskGroup` would lose a cancellation that arrives together with an error.
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        failed, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    failed.pop().result()
