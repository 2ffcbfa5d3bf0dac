"""Run each btest as a test of its own, so that one summary counts them all."""

import os
import re
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from spillway_lab.requirements import search_path

HERE = Path(__file__).parent
TRACES = list((HERE.parent / "traces").glob("*.pcap"))
TESTS = sorted(
    str(path.relative_to(HERE))
    for path in HERE.glob("[a-z]*/*")
    if path.is_file() and b"@TEST-DOC" in path.read_bytes()
)


def check_btest(name, **environment):
    path = os.pathsep.join([str(Path(sys.executable).parent), search_path()])
    # btest names a socket in TMPDIR after its process id, and every sandbox has the same ids.
    with TemporaryDirectory() as folder:
        done = subprocess.run(
            ["btest", "--diagnostics", "--verbose", name],
            cwd=HERE,
            env=os.environ | {"PATH": path, "TMPDIR": folder} | environment,
            capture_output=True,
            text=True,
        )
    assert "all 1 tests successful" in done.stderr, done.stdout + done.stderr


@pytest.mark.zeek
@pytest.mark.parametrize("name", TESTS)
def test_btest(name):
    check_btest(name)


@pytest.mark.zeek
def test_windows_are_the_same_under_zeeks_script_compiler():
    check_btest("policy/windows.zeek", ZEEK_ZAM="1")


def test_every_capture_has_a_btest():
    words = {word for name in TESTS for word in (HERE / name).read_text().split()}
    assert {trace.stem for trace in TRACES} <= words


def test_every_capture_in_clear_text_is_compared_with_its_ground_truth():
    btests = "".join((HERE / name).read_text() for name in TESTS)
    clear = {trace.stem for trace in TRACES if trace.stem.startswith(("ftp-", "gftp-", "edge-"))}
    assert clear == set(re.findall(r"check-truth (\S+)", btests))
