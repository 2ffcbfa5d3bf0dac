"""The Zeek package writes the logs that were recorded, and exports the released names."""

import re
import subprocess

import pytest

from compatibility import versions
from compatibility.recordings import assert_as_recorded
from spillway_lab.requirements import find_zeek

pytestmark = pytest.mark.zeek

# An allowed file, a file elsewhere, and a channel that is reused for a forbidden file.
CAPTURES = "gftp-modee-p4-get", "ftp-dotdot", "gftp-fast-reuse-get"
POLICY = """
redef Spillway::policies += {
    ["project-x"] = Spillway::Policy(
        $local_nets=set(192.0.2.0/24), $remote_nets=set(198.51.100.0/24),
        $paths=set("/data/genomics/project-x/")),
};
"""
# Ids are drawn at random, and a reason is a sentence for people.
UNPINNED = "uid", "shunt_id", "reason"


@pytest.fixture
def zeek(tmp_path):
    """Return a function that runs Zeek with the package and a script."""
    (tmp_path / "spillway").symlink_to(versions.under_test(tmp_path / "old") / "zeek-pkg/scripts")

    def run(script, *options):
        (tmp_path / "site.zeek").write_text(script)
        command = [find_zeek(), *options, "spillway", "site.zeek"]
        return subprocess.check_output(command, cwd=tmp_path, text=True, timeout=120)

    return run


def read_table(path):
    """Return the type of each column of a log, in their order, and the log's rows."""
    lines = [line.split("\t") for line in path.read_text().splitlines()]
    header = {line[0]: line[1:] for line in lines if line[0].startswith("#")}
    columns = dict(zip(header["#fields"], header["#types"], strict=True))
    return columns, [dict(zip(columns, line, strict=True)) for line in lines if line[0][0] != "#"]


def test_the_logs_have_their_columns_and_rows(zeek, tmp_path):
    answers = {}
    for capture in CAPTURES:
        zeek(POLICY, "-Cr", versions.REPOSITORY / f"testing/traces/{capture}.pcap")
        columns, rows = read_table(tmp_path / "spillway.log")
        answers[capture] = [
            row | {name: "<set>" for name in UNPINNED if row[name] != "-"} for row in rows
        ]
    # A script that reads columns by their position breaks unless new ones come last.
    answers["spillway.log"] = {str(n): list(column) for n, column in enumerate(columns.items())}
    columns, _ = read_table(tmp_path / "conn.log")
    answers["conn.log"] = {name: kind for name, kind in columns.items() if "spillway" in name}
    assert_as_recorded("logs", answers)


def test_every_name_in_the_released_manual_exists(zeek, tmp_path):
    manual = versions.export(versions.RELEASED, tmp_path / "released") / "docs"
    text = "".join(page.read_text() for page in manual.glob("*.md"))
    promised = set(re.findall(r"\bSpillway::\w+(?:::\w+)?", text))
    assert len(promised) > 10
    listing = (
        "event zeek_init() { for ( name, id in global_ids() ) if ( id$exported ) print name; }"
    )
    names = zeek(f"@load spillway/netcontrol\n{listing}").split()
    modules = {name.rpartition("::")[0] for name in names}
    assert promised - {*names, *modules} == set()
