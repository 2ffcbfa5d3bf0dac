"""Runs the `spillway` command."""

import asyncio
import json
import subprocess

from click.testing import CliRunner

from spillway.cli.main import main
from support import sites

ADMIN = sites.token_of("admin")


async def spillway(line, token=ADMIN, status=0):
    """Run a command in the test's own process, and return what it prints."""
    runner = CliRunner(env={"SPILLWAY_TOKEN": token}, catch_exceptions=False)
    result = await asyncio.to_thread(runner.invoke, main, line)
    assert result.exit_code == status, result.output
    return result.output


def report_of(*arguments):
    """Run a demo or a benchmark, which makes a lab of its own, and return its JSON."""
    command = ["spillway", *arguments, "--json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=580)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)
