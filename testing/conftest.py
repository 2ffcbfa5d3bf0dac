"""Run the tests in the lab's sandbox, and skip loudly those that this machine cannot run."""

import os
import sys
from functools import cache

import pytest
from hypothesis import HealthCheck, settings

from spillway_lab import requirements, sandbox

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("support")

SKIPPED = pytest.StashKey[dict[str, int]]()


@cache
def lack_of(marker):
    """Why the tests with this marker cannot run, or None."""
    try:
        if marker == "zeek":
            requirements.find_zeek()
        else:
            requirements.check_machine()
            sandbox.check_possible()
    except requirements.LabError as error:
        return str(error)
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    if sandbox.is_inside() or lack_of("lab"):
        return None
    return sandbox.run([sys.executable, "-m", "pytest", *config.invocation_params.args])


def pytest_runtest_setup(item):
    for marker in ("zeek", "lab"):
        if item.get_closest_marker(marker) and (lack := lack_of(marker)):
            if os.environ.get("REQUIRE_ZEEK") == "1" and item.get_closest_marker("zeek"):
                pytest.fail(f"REQUIRE_ZEEK=1, but {lack}", pytrace=False)
            counts = item.config.stash.setdefault(SKIPPED, {})
            counts[marker] = counts.get(marker, 0) + 1
            pytest.skip(lack)


def pytest_terminal_summary(terminalreporter, config):
    for marker, count in config.stash.get(SKIPPED, {}).items():
        needs = "Zeek" if marker == "zeek" else "the lab"
        line = f"SKIPPED {count} tests that need {needs}: {lack_of(marker)}"
        terminalreporter.write_line(line, yellow=True, bold=True)
