"""What a site with only taps does: `zkg install`, one line in zeekctl.cfg, and `zeekctl deploy`."""

import json
import re
import shutil
import socket

import pytest

from spillway_lab.cables import cable, ip
from spillway_lab.lab import ALLOWED, FOLDER, OTHER
from spillway_lab.network import DTN, REMOTE
from spillway_lab.processes import run, wait_for
from spillway_lab.tapped import running_tapped
from spillway_sensor import libbpf
from support.sites import REPOSITORY
from support.transfers import slow_download, wait_for_row
from support.zeekctl import CLUSTER, SETTINGS, STANDALONE, WITHOUT_POLICY, installed_site

pytestmark = [pytest.mark.lab, pytest.mark.zeek, pytest.mark.slow]

GUIDE = (REPOSITORY / "docs/how-to/shunt-on-the-sensors.md").read_text()
SENSOR_ONLY = re.search(r"```ini\n +(.*\n)", GUIDE)[1]
BY_HOSTS = WITHOUT_POLICY + re.search(r"(?s)```zeek\n(.*?)```", GUIDE)[1]
MANAGER, WORKER = "10.254.0.1", "10.254.0.2"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with installed_site(tmp_path_factory.mktemp("site")) as site:
        (site.prefix / "etc/networks.cfg").write_text("192.0.2.0/24 Campus\n2001:db8:1::/48\n")
        yield site


@pytest.fixture
def lab():
    with running_tapped(spillway=False) as lab:
        yield lab


def spillway(site, *arguments, status=0):
    """Run the command that zkg has put beside Zeek's own."""
    token = f"SPILLWAY_TOKEN_FILE={site.spool}/spillway/admin.token"
    command = "env", "-u", "SPILLWAY_CA_FILE", token, site.prefix / "bin/spillway"
    # Standard error follows the JSON, and has a slow run's progress.
    return json.JSONDecoder().raw_decode(site.run(*command, *arguments, "--json", status=status))[0]


def until_ready(site):
    def ready():
        [domain] = spillway(site, "status")["domains"]
        return all(each["state"] == "ready" for each in domain["filters"]) and domain["filters"]

    return wait_for("the filters", ready, 120)


def doctor(site, status=0):
    links = spillway(site, "doctor", status=status)["links"]
    return {each["link"]: each["state"] for each in links}


def has_filter(name):
    return bool(libbpf.attached(socket.if_nametoindex(name)))


def test_a_cluster_is_spared_an_approved_transfer_and_says_why(site, lab):
    with site.deployed(CLUSTER, SENSOR_ONLY):
        assert [each["interfaces"] for each in until_ready(site)] == [{"sensor-a": "native"}]
        status = site.run("zeekctl", "status")
        for name in ("controller", "sensor-localhost", "bridge"):
            assert f"spillway-{name}: running" in status
        with slow_download(ALLOWED / "whole") as download:
            installed = wait_for_row(site.log, "installed", resp_p=download.port)
            assert download.finish()
        ended = wait_for_row(site.log, "ended", resp_p=download.port)
        assert (installed["action"], ended["action"]) == ("whitelist", "whitelist")
        [row] = wait_for("conn.log", lambda: [r for r in site.log("conn") if "spillway_bytes" in r])
        assert row["conn_state"] == "SF"
        assert row["orig_bytes"] == 20_000_000
        assert row["spillway_bytes"] == ended["bytes"] > 15_000_000 > row["orig_ip_bytes"]
        [answer] = spillway(site, "why", "whole")["answers"]
        assert (answer["outcome"], answer["bypassed"]) == ("whitelisted", False)
        assert (answer["bytes"], answer["advice"]) == (ended["bytes"], "")
        report = spillway(site, "report")
        assert (report["bytes"], report["whitelisted_bytes"]) == (0, ended["bytes"])
        assert [each["name"] for each in report["whitelisted_by_peer"]] == [REMOTE.ipv4]
        estimate = spillway(site, "estimate", site.folder / "logs/current", "--deployed")
        assert [(each["local"], each["bytes"]) for each in estimate["pairs"]] == [("client", 20e6)]
        ends = DTN.ipv4, REMOTE.ipv4, ALLOWED / "later"
        assert spillway(site, "why", "--what-if", *ends)["answers"][0]["outcome"] == "whitelisted"

        with slow_download(ALLOWED / "cut") as download:
            wait_for_row(site.log, "installed", resp_p=download.port)
            download.control.putcmd(f"RETR {OTHER}/secret")
            assert "outside" in wait_for_row(site.log, "ended", resp_p=download.port)["reason"]
        with slow_download(ALLOWED / "held") as download:
            wait_for_row(site.log, "installed", resp_p=download.port)
            spillway(site, "hold", "all", "--for", "1s", "--reason", "drill", "--yes")
            wait_for_row(site.log, "ended", resp_p=download.port, code="held")
            [answer] = spillway(site, "why", "held")["answers"]
            assert (answer["code"], answer["by"]) == ("held", "admin")
        assert [r["message"] for r in site.log("reporter") if r["level"] != "Reporter::INFO"] == []
    assert not list(site.spool.glob("spillway-*.pid"))


def test_a_deploy_keeps_a_shunt_and_the_filter_leaves_with_the_option(site, lab):
    with site.deployed(STANDALONE, SENSOR_ONLY, BY_HOSTS):
        until_ready(site)
        with slow_download(ALLOWED / "kept", 60_000_000) as download:
            download.read_until(12_000_000)
            installed = wait_for_row(site.log, "installed", resp_p=download.port)
            site.deploy(workers=False)
            assert wait_for_row(site.log, "kept")["shunt_id"] == installed["shunt_id"]
            until_ready(site)
            assert download.finish()

            def counted():
                shunts = spillway(site, "shunts", "list")
                return [s for s in shunts if s["bytes_out"] > 30_000_000 and s["bytes_complete"]]

            assert wait_for("the count", counted)[0]["id"] == installed["shunt_id"]
        states = doctor(site)
        assert {states[link] for link in ("config", "zeek", "zeekctl", "bridge")} == {"ok"}
        assert "filters" in states
        assert not {"switch", "ports", "nodes"} & states.keys()
        ip(None, "address add 203.0.113.1/24 dev sensor-a")
        wait_for("the cause", lambda: "has the address" in site.run("zeekctl", "status"))
        assert doctor(site, status=1)["filters"] == "broken"
        ip(None, "address flush dev sensor-a")
        until_ready(site)
        assert has_filter("sensor-a")
        site.configure(STANDALONE, "")
        site.run("zeekctl", "deploy")
        assert not has_filter("sensor-a")


def test_the_check_names_what_keeps_a_site_from_starting(site, lab):
    def fault(nodes=STANDALONE, settings=""):
        site.configure(nodes, SENSOR_ONLY + settings)
        return site.run("zeekctl", "check", status=1)

    assert "starts a controller of its own" in fault(settings=SETTINGS)
    assert "past the kernel" in fault(STANDALONE.replace("sensor-a", "netmap::sensor-a"))
    with socket.create_server(("127.0.0.1", 8653)):
        assert "another program has the port 8653" in fault()
    ip(None, "address add 203.0.113.1/24 dev sensor-a")
    assert "on localhost: sensor-a has the address 203.0.113.1" in fault()
    assert not has_filter("sensor-a")


@pytest.fixture
def worker_host(site, lab, monkeypatch):
    """Make a second host with a tap and an SSH server. It lacks the packages that zkg installed."""
    run("ip", "netns", "add", "worker")
    lab.add_tap("worker-tap", "capture", "worker")
    cable("to-worker", "eth0", "worker")
    ip(None, f"address add {MANAGER}/24 dev to-worker")
    ip("worker", "link set lo up", f"address add {WORKER}/24 dev eth0")
    (home := FOLDER / "home").joinpath(".ssh").mkdir(parents=True)
    run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", home / "key")
    (home / "key.pub").rename(home / ".ssh/authorized_keys")
    run("dropbearkey", "-t", "ed25519", "-f", home / "host-key")
    (home / "passwd").write_text(f"root:x:0:0::{home}:/bin/sh\n")
    own = 'mount --bind "$0" /etc/passwd && mount -t tmpfs tmpfs /run/zkg && exec "$@"'
    options = "-F", "-E", "-s", "-r", home / "host-key", "-P", home / "pid"
    server = lab.spawn("ssh", "sh", "-c", own, home / "passwd", "dropbear", *options, host="worker")
    server.wait_until("the SSH server", lambda: run("ss", "-Htln", "sport = 22", host="worker"))
    # This gives ssh the key, so that the settings of this machine's own user play no part.
    keys = f"-F /dev/null -i {home}/key -oStrictHostKeyChecking=no -oUserKnownHostsFile=/dev/null"
    (home / "ssh").write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} {keys} "$@"\n')
    (home / "ssh").chmod(0o755)
    monkeypatch.setitem(site.env, "PATH", f"{home}:{site.env['PATH']}")
    yield
    ip(None, "link delete to-worker")


@pytest.mark.usefixtures("worker_host")
def test_a_worker_on_another_host_gets_its_agent_through_ssh(site):
    nodes = CLUSTER.replace(
        "host=localhost\ninterface=sensor-a", f"host={WORKER}\ninterface=capture"
    )
    # The hosts share Zeek's own folders. Each node then copies Zeek's binary, and two that start
    # together would overwrite each other's copy unless each uses its own working folder.
    shared = "HaveNFS = 1\nTmpExecDir = .\n"
    with site.deployed(nodes.replace("localhost", MANAGER), SENSOR_ONLY + shared):
        assert [each["name"] for each in until_ready(site)] == [f"sensor-{WORKER}"]
        with slow_download(ALLOWED / "far") as download:
            wait_for_row(site.log, "installed", resp_p=download.port)
            assert download.finish()
        assert wait_for_row(site.log, "ended", resp_p=download.port)["bytes"] > 15_000_000
        agents = "pgrep", "-fc", "^[^ ]*python[^ ]* -P -m spillway_sensor"
        assert site.run(*agents) == "1\n"
    wait_for("the agent to end", lambda: run("sh", "-c", '"$@" || :', "sh", *agents) == "0\n")
