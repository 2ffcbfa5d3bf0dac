"""Run the jobs of a long-lived client side by side."""

import asyncio
from collections.abc import Coroutine
from typing import Any, NoReturn


async def race(*jobs: Coroutine[Any, Any, NoReturn]) -> NoReturn:
    """Run endless jobs until one fails, stop the others, and raise what it raised."""
    # Not a TaskGroup: that loses a cancellation which comes together with a fault.
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        failed, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    failed.pop().result()
