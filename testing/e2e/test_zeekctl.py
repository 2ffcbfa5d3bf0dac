"""What a site does: `zkg install`, two lines in zeekctl.cfg, and `zeekctl deploy`."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

from spillway_lab.lab import ALLOWED, FOLDER, OTHER, Settings, running
from spillway_lab.processes import run, wait_for
from support.certificates import turn_tls_on
from support.installs import AS_NOBODY
from support.transfers import slow_download, wait_for_row
from support.zeekctl import (
    CLUSTER,
    CONTROL,
    DATA,
    LOCAL,
    NO_LOGGER,
    SETTINGS,
    STANDALONE,
    installed_site,
)

pytestmark = [pytest.mark.lab, pytest.mark.zeek, pytest.mark.slow]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with installed_site(tmp_path_factory.mktemp("site")) as site:
        yield site


@pytest.fixture
def running_lab():
    """Give each test its own lab, or the controller would miss the sensor between deployments."""
    with running(Settings(zeek=False)) as lab:
        yield lab


def reported_load(lab):
    """Return sensor "zeek" as `spillway status` shows it, or None until it has a load."""
    command = [sys.executable, "-m", "spillway", "status", "--json"]
    [domain] = json.loads(subprocess.check_output(command, env=lab.environment))["domains"]
    sensors = {sensor["name"]: sensor for group in domain["groups"] for sensor in group["sensors"]}
    return None if sensors["zeek"]["load"] is None else sensors["zeek"]


def test_zkg_test_passes(site):
    # btest's socket is named after a process id, so it needs a folder of this sandbox's own.
    assert "all tests passed" in site.run("env", "TMPDIR=/run", "zkg", "test", site.package)


def test_another_user_can_load_the_package_and_run_its_bridge(site):
    [pointer] = site.prefix.rglob("programs-python")
    python = site.run(*AS_NOBODY, "cat", pointer, pointer.with_name("spillway_zeekctl.py")).split()[
        0
    ]
    assert "Usage" in site.run(*AS_NOBODY, python, "-P", "-m", "spillway_bridge", "--help")
    script = ("-e", "print |Spillway::policies|")
    assert site.run(*AS_NOBODY, "env", "-C", "/", "zeek", "packages", *script) == "0\n"


@pytest.mark.parametrize(
    ("nodes", "backend", "transport"),
    [
        (CLUSTER, "Broker", "websocket"),
        (CLUSTER, "ZeroMQ", "websocket"),
        (CLUSTER, "Broker", "broker"),
        (STANDALONE, "Broker", "websocket"),
        (STANDALONE, "ZeroMQ", "websocket"),
        (STANDALONE, "Broker", "broker"),
    ],
    ids=lambda value: {CLUSTER: "cluster", STANDALONE: "standalone"}.get(value, value),
)
def test_a_deployed_site_bypasses_a_live_transfer_and_revokes_one(
    site, lab, nodes, backend, transport
):
    with site.deployed(
        nodes, f"{SETTINGS}ClusterBackend = {backend}\nspillway.transport = {transport}\n"
    ):
        with slow_download(ALLOWED / "whole") as download:
            installed = wait_for_row(site.log, "installed", resp_p=download.port)
            before = lab.network.firewall_bytes()
            assert download.finish()
            assert lab.network.firewall_bytes() - before < 1_000_000
        with slow_download(ALLOWED / "cut") as download:
            wait_for_row(site.log, "installed", resp_p=download.port)
            download.control.putcmd(f"RETR {OTHER}/secret")
            assert "outside" in wait_for_row(site.log, "ended", resp_p=download.port)["reason"]

        def counted():
            return [
                r["spillway_bytes"]
                for r in site.log("conn")
                if r.get("spillway_shunt") == installed["shunt_id"]
            ]

        assert wait_for("conn.log", counted)[0] > 15_000_000
        assert wait_for("the sensor's load", lambda: reported_load(lab))["load"] > 0
        assert [
            row["message"] for row in site.log("reporter") if row["level"] != "Reporter::INFO"
        ] == []
    assert "spillway-bridge: stopped" in site.run("zeekctl", "status", status=1)


def test_the_native_bridge_reaches_a_controller_with_a_private_ca(site, lab):
    turn_tls_on(lab)
    keys = f"spillway.transport = broker\nspillway.ca_file = {FOLDER}/ca.pem\n"
    with site.deployed(STANDALONE, SETTINGS.replace("http:", "https:") + keys):
        assert "zeek" in lab.api(lambda api: api.status()).streams


def test_either_worker_may_be_first_and_losing_one_revokes(site, lab):
    # With the port as a condition, no shunt comes before both workers have reported.
    local = LOCAL.replace("$direction", '$local_ports=set("1024-65535"), $direction')
    with site.deployed(CLUSTER, local=local):
        for late in (CONTROL, DATA):
            os.kill(site.pid(late), signal.SIGSTOP)
            with slow_download(ALLOWED / late) as download:
                os.kill(site.pid(late), signal.SIGCONT)
                assert "orig_p" in wait_for_row(site.log, "installed", resp_p=download.port)
                assert download.finish()
        with slow_download(ALLOWED / "blind") as download:
            wait_for_row(site.log, "installed", resp_p=download.port)
            os.kill(site.pid(CONTROL), signal.SIGKILL)
            assert CONTROL in wait_for_row(site.log, "ended", resp_p=download.port)["reason"]


@pytest.mark.usefixtures("early_bypass")
def test_an_early_bypass_is_granted_once_a_stalled_worker_has_caught_up(site, lab):
    patient = "redef Spillway::worker_poll_timeout = 1min;\n"
    with site.deployed(CLUSTER, f"{SETTINGS}ClusterBackend = ZeroMQ\n", LOCAL + patient):

        def is_bypassed_early():
            with slow_download(ALLOWED / "first", 1_000_000) as first:
                return "orig_p" not in wait_for_row(site.log, "requested", resp_p=first.port)

        wait_for("the manager to hear from both workers", is_bypassed_early)
        os.kill(site.pid(DATA), signal.SIGSTOP)
        with slow_download(ALLOWED / "second") as download:
            download.read_until(2_000_000)
            resumed = time.time()
            os.kill(site.pid(DATA), signal.SIGCONT)
            requested = wait_for_row(site.log, "requested", resp_p=download.port)
            assert "orig_p" not in requested
            assert requested["ts"] >= resumed


def test_a_worker_may_report_under_another_name_and_an_unknown_one_is_warned_of(site, lab):
    local = LOCAL + 'redef Spillway::sensor_name = Cluster::node == "zeek-1" ? "" : "nobody";\n'
    with site.deployed(CLUSTER, local=local):

        def warnings():
            return [r["message"] for r in site.log("reporter") if r["level"] != "Reporter::INFO"]

        [warning] = wait_for("the warning", warnings)
        assert "there is no sensor nobody" in warning
        assert wait_for("the other worker's load", lambda: reported_load(lab))["state"] == "up"


def test_check_reports_two_policies_under_one_name(site):
    policy = '["p"] = Spillway::Policy($local_nets=set(192.0.2.0/24), $remote_nets=set(0.0.0.0/0)'
    both = f"{policy}, $action=Spillway::INSPECT), {policy})"
    site.configure(STANDALONE, "", f"@load packages\nredef Spillway::policies += {{ {both} }};\n")
    assert "a later one has the same name" in site.run("zeekctl", "check", status=1)


def test_the_bridge_is_watched_and_a_bad_deploy_leaves_the_old_one_running(site, lab):
    with site.deployed(STANDALONE):
        zeek, supervisor = site.pid("zeek"), site.pid("bridge")
        log = site.spool / "spillway-bridge.log"
        assert f"spillway-bridge: running, pid {supervisor}" in site.run("zeekctl", "status")

        os.kill(int(run("pgrep", "--parent", supervisor)), signal.SIGKILL)
        wait_for("the bridge to be restarted", lambda: log.read_text().count("in step") == 2)
        os.killpg(supervisor, signal.SIGKILL)
        wait_for("status to show it", lambda: "bridge: stopped" in site.run("zeekctl", "status"))
        site.run("zeekctl", "cron")
        wait_for("cron to restart it", lambda: log.read_text().count("in step") == 3)

        site.configure(
            STANDALONE, local=LOCAL.replace("$direction", '$windows=set("Fry"), $direction')
        )
        assert 'policy "project-x": windows: cannot read "Fry"' in site.run(
            "zeekctl", "deploy", status=1
        )
        assert str(zeek) in site.run("zeekctl", "status")


@pytest.mark.parametrize(
    ("nodes", "settings", "message"),
    [
        (NO_LOGGER, f"{SETTINGS}ClusterBackend = ZeroMQ", "ZeroMQ needs a logger"),
        (
            CLUSTER,
            f"{SETTINGS}ClusterBackend = ZeroMQ\nspillway.transport = broker",
            "needs ClusterBackend = Broker",
        ),
        (STANDALONE, f"{SETTINGS}spillway.transport = pigeon", "must be websocket or broker"),
        (
            STANDALONE,
            "spillway.url = http://127.0.0.1:8653",
            "set both spillway.url and spillway.token_file",
        ),
        (
            STANDALONE,
            "spillway.url = http://127.0.0.1:8653\nspillway.token_file = /no/such",
            "cannot read /no/such",
        ),
    ],
    ids=range(5),
)
def test_a_layout_that_cannot_work_is_refused_by_name(site, nodes, settings, message):
    site.configure(nodes, settings + "\n")
    assert message in site.run("zeekctl", "deploy", status=1)
