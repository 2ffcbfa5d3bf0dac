"""Run the tests in the lab's sandbox, and skip loudly those that this machine cannot run."""

import os
import shlex
import shutil
import sys
from collections import Counter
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

# With either of these, pytest explains a failed `==` by a whole diff. For a megabyte that takes
# hours, even if the failure is one that the test expects.
for name in ("CI", "BUILD_NUMBER"):
    os.environ.pop(name, None)

NEEDS = {"zeek": "Zeek", "lab": "the lab"}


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


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(specs):
    """With `-n`, each worker has a sandbox of its own, since labs use fixed ports and names."""
    if sandbox.is_inside():
        enter = "import sys, spillway_lab.sandbox as s; sys.exit(s.run(sys.argv[1:]))"
        for spec in specs:
            spec.python = shlex.join([sys.executable, "-c", enter, sys.executable])


def pytest_runtest_setup(item):
    for marker in NEEDS:
        if item.get_closest_marker(marker) and (lack := lack_of(marker)):
            if os.environ.get("REQUIRE_ZEEK") == "1" and item.get_closest_marker("zeek"):
                pytest.fail(f"REQUIRE_ZEEK=1, but {lack}", pytrace=False)
            pytest.skip(f"{NEEDS[marker]}: {lack}")
    for mark in item.iter_markers("needs"):
        if not shutil.which(mark.args[0]):
            pytest.skip(f"{mark.args[0]}, which is not on PATH")


def pytest_terminal_summary(terminalreporter):
    skipped = terminalreporter.stats.get("skipped", [])
    for reason, count in Counter(report.longrepr[2] for report in skipped).items():
        line = f"SKIPPED {count} tests that need {reason.removeprefix('Skipped: ')}"
        terminalreporter.write_line(line, yellow=True, bold=True)
