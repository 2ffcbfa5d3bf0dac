"""Holds, revokes and observe-only, against real Zeek, Globus and the firewall's agent."""

import sys
from contextlib import contextmanager

import pytest

from spillway.api.holds import HoldRequest
from spillway_lab import gridftp
from spillway_lab.firewall import ALONE
from spillway_lab.lab import ALLOWED, FOLDER, Settings, running
from spillway_lab.network import DTN, REMOTE
from spillway_lab.processes import wait_for
from support.daemons import agent_stopped
from support.firewalls import flow_of, mark_of, tcp_pair
from support.hosts import make_socket
from support.sites import with_keys
from support.transfers import slow_download, wait_for_row

pytestmark = [pytest.mark.lab, pytest.mark.zeek]

# The lab's Netfilter policy marks this port.
MARKED = 50010
# A connection from outside has this mark until a rule matches it.
UNDECIDED = 0x62100000


@pytest.fixture(scope="module")
def running_lab():
    with running(Settings(netfilter=True, rtt_ms=0, firewall_mbps=None)) as lab:
        yield lab


@contextmanager
def restarting(lab, daemon):
    sessions = lab.bridge.log.read_text().count("in step")
    daemon.stop()
    yield
    daemon.start()
    lab.wait_for_switch()
    wait_for("Zeek's return", lambda: lab.bridge.log.read_text().count("in step") > sessions, 60)


@contextmanager
def fast_agent(lab):
    """Run an agent that lists the marked connections every second, and not twice a minute."""
    code = "from spillway_firewall import cli, shunter; shunter._LIST_EVERY = 1.0; cli.main()"
    command = sys.executable, "-c", code, "run", "-c", f"{ALONE.name}.toml"
    with agent_stopped(lab):
        agent = lab.spawn("fast", *command, host=ALONE.name)
        try:
            agent.wait_until("its start", lambda: agent.has_said("in step"))
            yield agent
        finally:
            agent.stop()


def small(name):
    """Start a download that outlasts any wait, since Zeek withdraws its request at the end."""
    return slow_download(ALLOWED / name, 6_000_000)


def statuses(lab, download):
    return [row["status"] for row in lab.log() if row["resp_p"] == download.port]


def first_answer(lab, download):
    def answers():
        return [r for r in lab.log() if r["resp_p"] == download.port and r["status"] != "requested"]

    return wait_for("an answer", answers)[0]


def zeeks(lab):
    return lab.api(lambda api: api.shunts(client="zeek"))


def test_a_hold_ends_a_transfers_bypass_and_the_transfer_goes_on(lab):
    with slow_download(ALLOWED / "held") as download:
        installed = wait_for_row(lab.log, "installed", resp_p=download.port)
        request = HoldRequest(target="project-x", duration=600, reason="ticket 7")
        lab.api(lambda api: api.hold("h", request))
        ended = wait_for_row(lab.log, "ended", shunt_id=installed["shunt_id"])
        assert ended["reason"].startswith("held by admin (hold h, of project-x, for 10m): ticket 7")
        with small("refused") as other:
            assert "ticket 7" in wait_for_row(lab.log, "refused", resp_p=other.port)["reason"]
            assert other.finish()
        assert download.finish()
    lab.api(lambda api: api.release_hold("h"))
    with small("released") as later:
        wait_for_row(lab.log, "installed", resp_p=later.port)
    assert statuses(lab, download) == ["requested", "installed", "ended"]
    assert statuses(lab, other) == ["requested", "refused"]


def test_a_running_transfer_is_bypassed_again_after_a_hold(lab):
    lab.api(lambda api: api.hold("h", HoldRequest(target="all", duration=600)))
    with slow_download(ALLOWED / "waiting") as download:
        wait_for_row(lab.log, "refused", resp_p=download.port, code="held")
        lab.api(lambda api: api.release_hold("h"))
        wait_for_row(lab.log, "installed", resp_p=download.port)
        assert download.finish()
    assert statuses(lab, download)[:4] == ["requested", "refused", "requested", "installed"]


def test_the_agent_waits_out_a_hold(lab):
    def shunted():
        return flow_of(client) in [shunt.match for shunt in lab.api(lambda api: api.shunts())]

    lab.api(lambda api: api.hold("h", HoldRequest(target="all", duration=600, reason="drill")))
    with fast_agent(lab) as agent:
        client, server = tcp_pair(MARKED)
        with client, server:
            wait_for("the agent's word", lambda: agent.has_said("stay on the firewall: held"))
            assert not shunted()
            lab.api(lambda api: api.release_hold("h"))
            wait_for("the shunt", shunted)


def test_the_firewall_does_not_mark_a_control_channel_that_comes_from_a_marked_port(lab):
    with make_socket(REMOTE, REMOTE.ipv4, MARKED + 1) as control:
        control.connect((DTN.ipv4, gridftp.PORT))
        assert control.recv(3) == b"220"
        assert mark_of(control) == UNDECIDED


def test_zeek_cannot_undo_a_revoke_with_a_further_file_or_after_restarts(lab):
    def is_refused(name):
        with small(name) as further:
            row = first_answer(lab, further)
            assert row["status"] == "refused", row
            assert row["reason"].startswith(f"admin revoked zeek/{shunt_id}"), row
            assert not {each.match.resp_p for each in zeeks(lab)} & {download.port, further.port}
            assert further.finish()

    with slow_download(ALLOWED / "revoked") as download:
        shunt_id = wait_for_row(lab.log, "installed", resp_p=download.port)["shunt_id"]
        lab.api(lambda api: api.revoke(shunt_id, client="zeek", reason="not today"))
        is_refused("further")
        assert download.finish()
    with restarting(lab, lab.zeek):
        pass
    is_refused("after-zeek")
    with restarting(lab, lab.controller):
        lab.write_config(Settings(early_bypass=True))
    is_refused("early")
    assert wait_for_row(lab.log, "refused", path=str(ALLOWED / "after-zeek"))["orig_p"]
    assert "orig_p" not in wait_for_row(lab.log, "refused", path=str(ALLOWED / "early"))


def test_observe_only_is_plain_in_every_log(lab):
    with restarting(lab, lab.controller):
        lab.write_config(Settings())
        config = FOLDER / "spillway.toml"
        config.write_text(with_keys(config.read_text(), "domains.campus", "observe_only = true"))
    before = lab.network.firewall_bytes()
    with small("observed") as download:
        assert "not installed" in wait_for_row(lab.log, "observed", resp_p=download.port)["reason"]
        assert download.finish()
    assert lab.network.firewall_bytes() - before > 1_000_000
    client, server = tcp_pair(MARKED)
    with client, server:
        wait_for("the agent's word", lambda: "observed bypass" in lab.agent.output())
    assert lab.api(lambda api: api.shunts()) == []
    assert statuses(lab, download) == ["requested", "observed"]
