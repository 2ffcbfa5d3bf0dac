"""What conftest.py does to a run of the tests."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

CONFTEST = Path(__file__).parents[1] / "conftest.py"
FILES = {
    "test_a.py": "def test_quick():\n    assert [1, 2] == [1, 3]\n",
    "test_b.py": "import pytest\n@pytest.mark.slow\ndef test_long():\n    pytest.skip('a moon')\n",
}


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    folder = tmp_path_factory.mktemp("suite")
    for name, text in (FILES | {"conftest.py": CONFTEST.read_text()}).items():
        (folder / name).write_text(text)
    return subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "no:cacheprovider"],
        cwd=folder,
        env=os.environ | {"CI": "true", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
        timeout=120,
    ).stdout


def test_ci_makes_no_whole_diff_of_a_failed_comparison(output):
    assert "1 failed" in output
    assert "Full diff" not in output


def test_the_last_lines_count_what_was_skipped(output):
    assert "SKIPPED 1 tests that need a moon" in output


def test_a_slow_file_runs_first(output):
    assert output.index("test_b.py s") < output.index("test_a.py F")
