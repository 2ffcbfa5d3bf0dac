"""Runs the tests in sandboxes, longest first, and reports those that this machine cannot run."""

import os
import shlex
import shutil
import sys
from collections import Counter, defaultdict
from functools import cache

import pytest
from hypothesis import HealthCheck, settings

from spillway_lab import requirements, sandbox

EFFORT = int(os.environ.get("FUZZ", "1"))
settings.register_profile(
    "seeded",
    max_examples=100 * EFFORT,
    derandomize=EFFORT == 1,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("support")

# With either of these variables, pytest explains a failed `==` by a whole diff. For a megabyte of
# data that takes hours, even if the test expects the failure.
for name in ("CI", "BUILD_NUMBER"):
    os.environ.pop(name, None)

NEEDS = {"zeek": "Zeek", "lab": "the lab"}
# Files run in the order of these markers, so that no worker starts a long file near the end.
LONGEST_FIRST = ["slow", "zeek", "lab"]
MAX_WORKERS = 8


@cache
def lack_of(marker):
    """Return the reason why the tests with this marker cannot run, or None."""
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
    """Start pytest again inside a sandbox, where this machine can make one."""
    if sandbox.is_inside() or lack_of("lab"):
        return None
    return sandbox.run([sys.executable, "-m", "pytest", *config.invocation_params.args])


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(specs):
    """Give each worker a sandbox of its own, since labs use fixed ports and names."""
    if sandbox.is_inside():
        enter = "import sys, spillway_lab.sandbox as s; sys.exit(s.run(sys.argv[1:]))"
        for spec in specs:
            spec.python = shlex.join([sys.executable, "-c", enter, sys.executable])


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Run two workers for each core, since a test spends about half of its time waiting."""
    return min(2 * len(os.sched_getaffinity(0)), MAX_WORKERS)


@pytest.fixture
def no_samples(monkeypatch):
    """Take no samples, as after a bridge has been checked. They use room that a test counts."""
    monkeypatch.setattr("spillway.backends.openflow.sampler.MAX_SAMPLED", 0)


def is_wanted(item):
    """Return False if the test is marked for other borders than the one that its lab has."""
    only_on = item.get_closest_marker("only_on")
    return not only_on or item.callspec.params["running_lab"] in only_on.args


def pytest_collection_modifyitems(items):
    items[:] = filter(is_wanted, items)
    markers = defaultdict(set)
    for item in items:
        markers[item.path].update(mark.name for mark in item.iter_markers())
    items.sort(key=lambda item: [name not in markers[item.path] for name in LONGEST_FIRST])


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
