"""Runs the `spillway` command in the test's own process."""

import asyncio

from click.testing import CliRunner

from spillway.cli.main import main
from support import sites

ADMIN = sites.token_of("admin")


async def spillway(line, token=ADMIN, status=0):
    runner = CliRunner(env={"SPILLWAY_TOKEN": token}, catch_exceptions=False)
    result = await asyncio.to_thread(runner.invoke, main, line)
    assert result.exit_code == status, result.output
    return result.output
