"""Which part may import which."""

import ast
import subprocess
import sys

import pytest

from support.sites import REPOSITORY


def imports_under(folder):
    files = list((REPOSITORY / folder).rglob("*.py"))
    assert files
    names = set()
    for node in (node for file in files for node in ast.walk(ast.parse(file.read_text()))):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
    return names


@pytest.mark.parametrize(
    ("folder", "allowed"),
    [
        ("controller/spillway/api", ("spillway.api.", "spillway.util.")),
        ("controller", ("spillway.",)),
        ("broker-bridge", ("spillway.api.", "spillway.util.", "spillway_bridge.")),
        ("firewall-agent", ("spillway.api.", "spillway.util.", "spillway_firewall.")),
        ("sensor-agent", ("spillway.api.", "spillway.util.", "spillway_sensor.")),
        ("zeek-pkg/zeekctl", ()),
    ],
)
def test_imports_of_our_own(folder, allowed):
    ours = {name for name in imports_under(folder) if name.startswith("spillway")}
    assert {name for name in ours if not name.startswith(allowed)} == set()


def test_the_model_has_no_io_and_no_clock():
    roots = {name.split(".")[0] for name in imports_under("controller/spillway/model")}
    assert roots <= {
        "spillway",
        "bisect",
        "collections",
        "functools",
        "heapq",
        "itertools",
        "operator",
        "dataclasses",
        "enum",
        "hashlib",
        "ipaddress",
        "math",
        "pathlib",
        "pydantic",
        "re",
        "typing",
    }


@pytest.mark.parametrize(
    ("part", "absent"),
    [
        ("bridge", ["os_ken", "prometheus_client", "rich", "defusedxml", "tomli_w"]),
        ("firewall", ["os_ken"]),
        ("sensor", ["os_ken"]),
    ],
)
def test_the_bridge_and_the_agent_run_without_the_controllers_libraries(part, absent):
    hide = f"import sys; sys.modules.update(dict.fromkeys({absent}))"
    script = f"{hide}; import spillway_{part}.__main__"
    done = subprocess.run([sys.executable, "-c", script, "--help"], capture_output=True, text=True)
    assert done.stdout.startswith(f"Usage: spillway-{part}"), done.stderr
