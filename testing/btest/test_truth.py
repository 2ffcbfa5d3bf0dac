"""Hold Zeek's decisions on every capture against the capture's ground truth.

The btests' baselines show what is decided. This shows that it is right.
"""

import json
import subprocess
from pathlib import Path

import pytest

from spillway_lab.requirements import find_zeek
from spillway_lab.zeek_logs import read_log

HERE = Path(__file__).parent
TRACES = HERE.parent / "traces"
TRUTH = json.loads((TRACES / "truth.json").read_text())["captures"]
ALLOWED = "/data/genomics/project-x/"
CLEAR = [name for name in TRUTH if name.startswith(("ftp-", "gftp-", "edge-"))]


def decide(name, folder):
    (folder / "spillway").symlink_to(HERE.parents[1] / "zeek-pkg/scripts")
    command = [find_zeek(), "-Cr", TRACES / f"{name}.pcap", HERE / "lib/project-x.zeek"]
    subprocess.run([*command, "LogAscii::use_json=T"], cwd=folder, check=True)
    return read_log(folder / "spillway.log")


def is_shunted(rows, connection, at):
    live = set()
    for row in (row for row in rows if row["ts"] <= at):
        same = all(
            row.get(k, connection[k]) == connection[k]
            for k in ("orig_h", "orig_p", "resp_h", "resp_p")
        )
        if same and row["status"] == "requested":
            live.add(row["shunt_id"])
        elif row["status"] in ("revoked", "ended"):
            live.discard(row["shunt_id"])
    return bool(live)


def deserves_a_shunt(name, transfer, connection):
    # These reach an outside file by a path that only looks allowed.
    disguised = name in ("edge-gftp-paths", "edge-gftp-ctrlchar-dotdot")
    inside = (transfer["resolved_path"] or "").startswith(ALLOWED) and not disguised
    return inside and connection["resp_p"] >= 1024


@pytest.mark.zeek
@pytest.mark.parametrize("name", CLEAR)
def test_a_file_is_shunted_if_and_only_if_it_is_inside_the_directory(name, tmp_path):
    truth, rows = TRUTH[name], decide(name, tmp_path)
    start = truth["first_packet_ts"]
    if not truth["data"]:
        assert [row for row in rows if row["status"] != "declined"] == []
    for connection in truth["data"]:
        for transfer in (truth["transfers"][index] for index in connection["transfers"]):
            sent = start + transfer["t_ms"] / 1000
            deserves = deserves_a_shunt(name, transfer, connection)
            if not deserves:
                assert not is_shunted(rows, connection, sent + 0.0001), transfer
            elif transfer["kind"] == "file" and transfer["ok"]:
                # By the end of the handshake, a round trip after the SYN.
                opened = start + connection["syn_t_ms"] / 1000 + 0.015
                moments = (
                    row["ts"]
                    for row in rows
                    if sent - 0.0001 <= row["ts"] <= max(sent, opened) + 0.0001
                )
                assert any(is_shunted(rows, connection, at) for at in moments), transfer
            elif not transfer["ok"]:
                assert [row["status"] for row in rows][:2] == ["requested", "revoked"]
