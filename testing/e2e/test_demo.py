"""`spillway demo` and `spillway lab`, as a user runs them."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from spillway_lab import gridftp, requirements
from spillway_lab.lab import ALLOWED, DOWNLOADS, Settings, running
from spillway_lab.processes import run, wait_for
from support.installs import offline_pip, snapshot

pytestmark = [pytest.mark.lab, pytest.mark.slow]

COMPILING = {"PYTHONDONTWRITEBYTECODE": ""}


def output_of(*command, cwd=None, env=None):
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | (env or {}), capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def check_demo(result):
    assert result["detector"] == "zeek"
    assert result["checksum_ok"] is True
    assert result["firewall_share"] < 0.05
    assert result["bypass_mbps"] >= 4 * result["firewall_mbps"]
    assert result["reaction_ms"] > 0
    by_file = {(Path(row["path"]).name, row["status"]) for row in result["log"]}
    assert by_file == {("payroll.db", "declined")} | {
        ("genome.bam", s) for s in ("requested", "installed", "ended")
    }


@pytest.mark.zeek
@pytest.mark.parametrize(("source", "option"), [("wheel", "--early"), ("git", "--no-early")])
def test_the_demo_runs_from_an_installed_package(tmp_path, source, option):
    repository, venv = snapshot(tmp_path / "checkout"), tmp_path / "venv"
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    pip = sys.executable, "-m", "pip", "--python", venv
    package = f"git+file://{repository}"
    if source == "wheel":
        output_of(
            *pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, repository, env=offline_pip()
        )
        [package] = tmp_path.glob("spillway-*.whl")
    # Compiling every library takes longer than the demo, which compiles only what it imports.
    output_of(*pip, "install", "--no-compile", package, env=offline_pip())
    repository.rename(tmp_path / "gone")

    result = json.loads(
        output_of(venv / "bin/spillway", "demo", "--json", option, cwd=tmp_path, env=COMPILING)
    )
    check_demo(result)
    exact = {"orig_p" in row for row in result["log"] if row["status"] == "installed"}
    assert exact == {option == "--no-early"}


@pytest.mark.zeek
def test_the_routed_demo_takes_a_transfer_around_a_router():
    result = json.loads(output_of("spillway", "demo", "--scenario", "routed", "--json"))
    check_demo(result)
    assert (result["topology"], {row["vlan"] for row in result["log"]}) == ("routed", {0})


@pytest.mark.zeek
def test_the_sensors_demo_keeps_a_transfer_from_zeek_with_no_switch():
    result = json.loads(output_of("spillway", "demo", "--scenario", "sensors", "--json"))
    assert result["checksum_ok"]
    assert 0.5 < result["removed_share"] < 1
    assert result["small_flows_whole"] == result["small_flows"] > 0
    assert {row["action"] for row in result["log"] if row["status"] == "installed"} == {"whitelist"}


@pytest.mark.needs("etcd")
def test_the_standby_demo_kills_the_leader_and_loses_nothing():
    result = json.loads(output_of("spillway", "demo", "--scenario", "standby", "--json"))
    assert result["checksum_ok"]
    assert result["block_kept"]
    assert {result["old_leader"], result["new_leader"]} == {"a", "b"}
    assert result["lost_packets"] == 0 < result["sent_packets"]
    assert result["firewall_share"] < 0.1
    assert result["takeover_ms"] > 0


@pytest.mark.zeek
@pytest.mark.parametrize("topology", ["one-armed", "two-uplinks"])
def test_zeek_has_a_transfer_bypassed_on_the_other_borders(topology):
    with running(Settings(topology)) as lab:
        source = gridftp.make_file(ALLOWED / "file", 30_000_000)
        lab.download(source, "-p", "2").wait()
        assert gridftp.same_checksum(source, DOWNLOADS / "file")
        assert lab.network.firewall_bytes() < 15_000_000


def test_one_command_runs_in_the_lab_and_its_status_comes_back():
    script = 'spillway status --json && test -n "$SPILLWAY_URL" && exit 7'
    done = subprocess.run(
        ["spillway", "lab", "--", "sh", "-c", script], capture_output=True, text=True
    )
    assert done.returncode == 7, done.stderr
    assert json.loads(done.stdout)["switches"][0]["state"] == "ready"


def test_without_a_command_the_lab_gives_a_shell():
    done = subprocess.run(
        ["spillway", "lab"], input="ip netns list\n", capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert {"dtn", "campus", "remote", "firewall"} <= {
        line.split(" (id")[0] for line in done.stdout.splitlines()
    }


def processes():
    found = set()
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            if stat.read_text().rpartition(")")[2].split()[0] != "Z":
                found.add(stat.parent.name)
        except OSError:
            continue
    return found


@pytest.mark.parametrize(
    ("kill", "number"),
    [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM), (os.kill, signal.SIGKILL)],
    ids=["ctrl-c", "term", "kill"],
)
def test_an_interrupted_lab_leaves_nothing_behind(kill, number):
    def traces():
        return run("ip", "-o", "link"), run("ip", "netns"), sorted(Path("/run").rglob("*"))

    before, running = traces(), processes()
    command = ["spillway", "lab", "--", "sh", "-c", "echo up; sleep 60"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, **pipes, text=True, start_new_session=True) as lab:
        assert lab.stdout.readline() == "up\n"
        assert len(processes() - running) > 5
        kill(lab.pid, number)
        assert "Traceback" not in lab.stderr.read()
    assert lab.returncode in (128 + number, -number)
    wait_for("every process to end", lambda: processes() <= running)
    assert traces() == before


@pytest.mark.parametrize(
    ("version", "message"), [(None, "is not on PATH"), ("6.0.4", "found: zeek version 6.0.4")]
)
def test_a_missing_or_old_zeek_is_named_with_the_install_page(
    monkeypatch, tmp_path, version, message
):
    monkeypatch.setattr(requirements, "search_path", lambda: str(tmp_path))
    if version:
        said = subprocess.CompletedProcess([], 0, f"zeek version {version}\n", "")
        monkeypatch.setattr(requirements.shutil, "which", lambda *_, **__: "zeek")
        monkeypatch.setattr(requirements.subprocess, "run", lambda *_, **__: said)
    with pytest.raises(requirements.LabError, match=f"{message}.*docs.zeek.org"):
        requirements.find_zeek()
