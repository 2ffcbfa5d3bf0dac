"""A takeover as Zeek and the firewalls meet it, and the fault benchmark for a standby."""

from contextlib import ExitStack

import pytest

from spillway.api.client import Client
from spillway.api.standby import HandoverRequest
from spillway_lab import member_faults
from spillway_lab.bench.faults.standby import KINDS
from spillway_lab.bench.faults.standby.campaign import HARMS, Campaign
from spillway_lab.lab import ALLOWED, Settings
from spillway_lab.processes import wait_for
from spillway_lab.standby import paused, running_with_standby
from spillway_lab.traffic import OpenConnections, member_serving
from support.commands import report_of
from support.transfers import entries_of, slow_download, wait_for_row

pytestmark = [pytest.mark.lab, pytest.mark.slow, pytest.mark.needs("etcd")]


@pytest.mark.zeek
def test_zeek_and_the_agent_leave_a_paused_leader_and_a_running_bypass_stays():
    with running_with_standby(Settings()) as lab, slow_download(ALLOWED / "long") as download:
        wait_for_row(lab.log, "installed", resp_p=download.port)
        assert lab.api(lambda api: api.revoke("flush")).confirmed
        leader, standby = lab.settled()
        before, joined = entries_of(download), lab.bridge.output().count("in step")
        with paused(leader.daemon):
            wait_for("the bridge", lambda: lab.bridge.output().count("in step") > joined)
            wait_for("the agent", lambda: all(lab.status_of(standby).domains[0].agents.values()))
            with slow_download(ALLOWED / "new", 2_000_000) as second:
                wait_for_row(lab.log, "installed", resp_p=second.port)
        assert lab.settled() == (standby, leader)
        after = entries_of(download)
        assert after.keys() == before.keys() != set()
        assert all(after[cookie] > age + 1 for cookie, age in before.items())
        assert download.finish()
        assert wait_for_row(lab.log, "ended", resp_p=download.port)["bytes"] > 15_000_000


def test_a_new_leader_keeps_the_clusters_slots_and_fails_a_member_over():
    with (
        running_with_standby(Settings(zeek=False, members=3)) as lab,
        OpenConnections(40) as opened,
    ):
        slots, (_, standby) = [member.slots for member in lab.cluster().members], lab.settled()
        lab.api(lambda api: api.hand_over(HandoverRequest()))
        wait_for("the handover", lambda: lab.status_of(standby).election.leads)
        lab.settled()
        lab.wait_for_cluster()
        assert [member.slots for member in lab.cluster().members] == slots
        victim = member_serving(lab)
        with member_faults.link_cut(victim):
            wait_for("the failover", lambda: member_serving(lab) != victim)
            assert len(opened.alive()) == 40


def test_no_kind_of_fault_loses_anything_or_lets_two_controllers_change_the_switch():
    result = report_of("bench", "faults", "--standby", "--quick")
    assert result["kinds"].keys() == KINDS.keys()
    assert [result[harm] for harm in ("changes_by_two_controllers", *HARMS)] == [0] * 6
    assert min(result["answers"][step] for step in ("block", "hold", "bypass")) > 0
    assert min(result["changes_by_the_leader"], result["table_readings"]) > 0


def test_the_benchmark_finds_each_harm():
    with running_with_standby(Settings(zeek=False, agent=False)) as lab, ExitStack() as cleanup:
        campaign = Campaign(lab, 1)
        campaign.prepare(cleanup)
        first, second, third = (shunt.id for shunt in lab.api(Client.shunts)[:3])
        clients = campaign.clients
        clients.blocks["100.64.9.1"] = clients.holds["100.64.9.2"] = None
        clients.removed.add(first)
        clients.deadlines[second] = 0
        lab.api(lambda api: api.revoke(third))
        campaign.check_leader()
        campaign.check_table()
        expected = "100.64.9.1", "100.64.9.2", first, third, second
        assert campaign.harms == {harm: {one} for harm, one in zip(HARMS, expected, strict=True)}
