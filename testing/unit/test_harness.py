"""What the test suite promises of itself."""

import os
import subprocess
import sys
from pathlib import Path

TESTING = Path(__file__).parent.parent


def run_pytest(folder, test):
    (folder / "conftest.py").write_text((TESTING / "conftest.py").read_text())
    (folder / "test_it.py").write_text(test)
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider"]
    environment = os.environ | {"CI": "true"}
    return subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, timeout=120
    ).stdout


def test_ci_makes_no_whole_diff_of_a_failed_comparison(tmp_path):
    said = run_pytest(tmp_path, "def test_it():\n    assert [1, 2] == [1, 3]\n")
    assert "1 failed" in said
    assert "Full diff" not in said


def test_the_last_lines_count_what_was_skipped(tmp_path):
    said = run_pytest(tmp_path, "import pytest\ndef test_it():\n    pytest.skip('a moon')\n")
    assert "SKIPPED 1 tests that need a moon" in said
