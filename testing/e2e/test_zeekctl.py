"""What a site does: `zkg install`, two lines in zeekctl.cfg, and `zeekctl deploy`."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from spillway_lab.lab import ALLOWED, FOLDER, HERE, OTHER, Settings, running
from spillway_lab.processes import run, wait_for
from spillway_lab.requirements import find_zeek
from spillway_lab.zeek_logs import read_log
from support.certificates import turn_tls_on
from support.installs import AS_NOBODY, NO_INDEX, download_wheels, snapshot
from support.sites import REPOSITORY
from support.transfers import slow_download, wait_for_row

pytestmark = [pytest.mark.lab, pytest.mark.zeek, pytest.mark.slow]

STANDALONE = "[zeek]\ntype=standalone\nhost=localhost\ninterface=sensor-a\n"
NO_LOGGER = """
[manager]
type=manager
host=localhost
[proxy]
type=proxy
host=localhost
[zeek-1]
type=worker
host=localhost
interface=sensor-a
[zeek-2]
type=worker
host=localhost
interface=sensor-a
"""
CLUSTER = "[logger]\ntype=logger\nhost=localhost\n" + NO_LOGGER

# The controller takes both for processes of the lab's sensor "zeek".
CONTROL, DATA = "zeek-1", "zeek-2"

# Control and data connections are made to reach different workers.
LOCAL = """
@load packages
redef ignore_checksums = T;
redef Spillway::load_interval = 1sec;
redef LogAscii::use_json = T;
redef Log::flush_interval = 0.1sec;
redef Broker::log_batch_interval = 0.1sec;
@if ( Cluster::node == "zeek-1" )
redef restrict_filters += { ["split"] = "port 2811" };
@endif
@if ( Cluster::node == "zeek-2" )
redef restrict_filters += { ["split"] = "not port 2811" };
@endif
""" + (HERE / "policy.zeek").read_text()

SETTINGS = f"""
spillway.url = http://127.0.0.1:8653
spillway.token_file = {FOLDER}/zeek.token
"""


class Site:
    def __init__(self, folder):
        self.prefix = Path(run(find_zeek().with_name("zeek-config"), "--prefix").strip())
        self.folder = folder
        self.spool = folder / "spool"
        self.spool.mkdir()
        (folder / "logs").mkdir()
        zkg = {
            "ZKG_DEFAULT_SOURCE": "",
            "ZKG_CONFIG_FILE": str(folder / "zkg.config"),
            "HOME": str(folder),
        }
        # This is meant for the operator's own commands. A bridge that read it would not start.
        stray = {"SPILLWAY_CA_FILE": "/no/such.pem"}
        self.env = os.environ | NO_INDEX | zkg | stray

    def run(self, *command, status=0):
        done = subprocess.run(
            command, env=self.env, umask=0o077, capture_output=True, text=True, timeout=900
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    def need_bindings(self):
        folder = run(find_zeek().with_name("zeek-config"), "--python_dir").strip()
        if not Path(folder, "broker").is_dir():
            pytest.skip("a Zeek that was built with Broker's Python bindings")

    def configure(self, nodes, settings=SETTINGS, local=LOCAL):
        base = (
            f"SendMail =\nMetricsPort = 0\nLogDir = {self.folder}/logs\nSpoolDir = {self.spool}\n"
        )
        base += "SitePolicyScripts = local.zeek\nMinDiskSpace = 0\nUseWebSocket = 0\n"
        # Otherwise the rows that a test waits for are moved away on the hour.
        base += "LogRotationInterval = 0\n"
        config = Path(run(find_zeek().with_name("zeek-config"), "--config_dir").strip())
        (config / "zeekctl.cfg").write_text(base + settings)
        (config / "node.cfg").write_text(nodes)
        (self.site_dir / "local.zeek").write_text(local)

    @property
    def site_dir(self):
        return Path(run(find_zeek().with_name("zeek-config"), "--site_dir").strip())

    @contextmanager
    def deployed(self, nodes, settings=SETTINGS, local=LOCAL):
        if "transport = broker" in settings:
            self.need_bindings()
        self.configure(nodes, settings, local)
        (self.spool / "spillway-bridge.log").unlink(missing_ok=True)
        try:
            self.run("zeekctl", "deploy")
            wait_for(
                "the bridge", lambda: "in step" in (self.spool / "spillway-bridge.log").read_text()
            )
            if "worker" in nodes:
                wait_for("the workers to join", self._workers_have_joined)
            yield
        finally:
            self.run("zeekctl", "stop")

    def _workers_have_joined(self):
        # The workers' own rows cannot show it, since they are lost until the logger is reached.
        heard = {(row["node"], row["message"].split(" (")[0]) for row in self.log("cluster")}
        return all(
            (node, f"got hello from {worker}") in heard
            for node in ("manager", "logger")
            for worker in (CONTROL, DATA)
        )

    def log(self, name="spillway"):
        return read_log(self.folder / f"logs/current/{name}.log")

    def pid(self, name):
        if name == "bridge":
            return int((self.spool / "spillway-bridge.pid").read_text())
        return int((self.spool / name / ".pid").read_text())


def surplus_btests():
    """Yield all btests but one of each folder. `zkg test` need not repeat test_btests.py."""
    for folder in (REPOSITORY / "testing/btest").glob("[a-z]*/"):
        files = [path for path in sorted(folder.glob("*")) if path.is_file()]
        yield from [path for path in files if b"@TEST-DOC" in path.read_bytes()][1:]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Install the package into Zeek's own folders, under an overlay that only this sandbox sees.

    The site has no package index, and its umask is 077.
    """
    site = Site(tmp_path_factory.mktemp("site"))
    layers = Path("/run/zeek-overlay")
    for name in ("upper", "work"):
        (layers / name).mkdir(parents=True, exist_ok=True)
    options = f"lowerdir={site.prefix},upperdir={layers}/upper,workdir={layers}/work"
    run("mount", "-t", "overlay", "overlay", "-o", options, site.prefix)
    try:
        plugins = run(find_zeek().with_name("zeek-config"), "--plugin_dir").strip()
        (site.folder / "zkg.config").write_text(
            f"[paths]\nstate_dir = /run/zkg\nscript_dir = {site.site_dir}\nplugin_dir = {plugins}\n"
        )
        site.package = snapshot(site.folder / "some-checkout", without=surplus_btests())
        download_wheels(site.package)
        site.run("zkg", "install", "--force", "--skiptests", site.package)
        yield site
    finally:
        run("umount", "--lazy", site.prefix)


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


def test_the_bridge_is_installed_without_the_controllers_libraries(site):
    [pointer] = site.prefix.rglob("bridge-python")
    assert "No module named 'os_ken'" in site.run(
        pointer.read_text().strip(), "-c", "import os_ken", status=1
    )


def test_another_user_can_load_the_package_and_run_its_bridge(site):
    [pointer] = site.prefix.rglob("bridge-python")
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
