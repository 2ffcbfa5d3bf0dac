"""Check the Zeek scripts' documentation and structure by reading them. This needs no Zeek."""

import re
from itertools import pairwise
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2] / "zeek-pkg/scripts"
SCRIPTS = {str(path.relative_to(ROOT)): path.read_text() for path in ROOT.rglob("*.zeek")}
# These match a declaration, and one of its record fields or enum values.
DECLARATION = re.compile(r"\t(global|const|option|type|redef) .*")
MEMBER = re.compile(r"\t\t(\w+: .*|[A-Z]\w*,?)")


def undocumented_exports(script):
    return [
        line.strip()
        for block in re.findall(r"^export \{$.*?^\}", script, re.MULTILINE | re.DOTALL)
        for above, line in pairwise(block.splitlines())
        if (DECLARATION.fullmatch(line) or MEMBER.fullmatch(line))
        and not re.fullmatch(r"\t+## .*\.", above)
    ]


def files_with(pattern):
    """Returns the scripts that match outside their comments."""
    code = {name: re.sub(r"(?m)^\s*#.*", "", script) for name, script in SCRIPTS.items()}
    return {name for name in code if re.search(pattern, code[name])}


def test_every_export_has_a_comment():
    missing = {name: undocumented_exports(script) for name, script in SCRIPTS.items()}
    assert {name: lines for name, lines in missing.items() if lines} == {}


@pytest.mark.parametrize("line", ["\toption b = 1;", "\t\tb: count;", "\t\tB,"])
def test_an_export_that_shares_a_comment_counts_as_undocumented(line):
    script = f"export {{\n\t## Does this.\n\tglobal a: event();\n{line}\n}}\n"
    assert undocumented_exports(script) == [line.strip()]


def test_every_script_begins_with_a_summary():
    assert [name for name, script in SCRIPTS.items() if not script.startswith("##! ")] == []


def test_only_the_cluster_files_know_of_a_cluster():
    assert files_with(r"Cluster::is_enabled") == {"__load__.zeek", "netcontrol/__load__.zeek"}
    assert files_with(r"Cluster::(local_node_type|node|manager_topic|worker_topic)") == {
        "cluster.zeek",
        "lists/cluster.zeek",
        "netcontrol/cluster.zeek",
    }


def test_only_the_lifecycle_sends_to_the_bridge():
    senders = files_with(r"Bridge::(request|renew|revoke|load|sync|list|pong)(_v1)?\b|to_bridge")
    assert {Path(name).parts[0] for name in senders} == {"lifecycle"}
