"""Failures of a firewall cluster, under real traffic."""

import os
from contextlib import ExitStack
from dataclasses import replace

import pytest

from spillway.api.messages import Refusal
from spillway_lab import member_faults
from spillway_lab.lab import running
from spillway_lab.network import DTN, REMOTE
from spillway_lab.processes import run, wait_for
from spillway_lab.traffic import BulkTransfer, member_serving
from support.clusters import (
    all_alive,
    flows,
    in_state,
    member_slots,
    reconfigured,
    restart_controller,
    settings,
    states,
    until_inactive,
    until_replicated,
    until_state,
    wait_until_refreshed,
)
from support.commands import report_of
from support.firewalls import (
    MIB,
    add,
    crosses,
    flow_of,
    stream,
    tcp_pair,
    timeout_of,
    udp_pair,
)
from support.hosts import Tap, make_socket, send_checked
from support.sites import bypass, flow, whitelist

pytestmark = [pytest.mark.lab, pytest.mark.slow]


@pytest.fixture(scope="module")
def running_lab():
    with running(replace(settings(), agent_keys='cluster.refresh = "2s"')) as lab:
        yield lab


@pytest.fixture(autouse=True)
def healthy_cluster(lab):
    lab.wait_for_cluster()


def test_the_active_members_share_the_traffic_and_still_refuse_what_no_rule_allows(
    lab, connections
):
    before = {firewall: firewall.counted() for firewall in lab.firewalls}
    assert all_alive(connections)
    busy = [firewall for firewall in lab.firewalls if firewall.counted() > before[firewall] + 2000]
    assert busy == in_state(lab, "active")
    assert sorted(member.share for member in lab.cluster().members) == [0, 0.5, 0.5]
    with make_socket(DTN, DTN.ipv4, 8000) as server, make_socket(REMOTE, REMOTE.ipv4) as client:
        server.listen()
        denied = member_serving(lab).counted("denied")
        client.setblocking(False)
        client.connect_ex((DTN.ipv4, 8000))
        wait_for("the refusal", lambda: member_serving(lab).counted("denied") > denied)


@pytest.mark.parametrize("side", ["inside", "outside"])
def test_a_standby_takes_over_from_a_cut_link_by_groups_alone(lab, connections, side):
    victim, [standby], before = member_serving(lab), in_state(lab, "standby"), member_slots(lab)
    table, bulk = flows(lab), BulkTransfer()
    with bulk.running(), member_faults.link_cut(victim, side):
        until_inactive(lab, victim)
        assert member_slots(lab)[standby.name] == before[victim.name]
        assert all_alive(connections)
    assert bulk.whole
    assert flows(lab) == table
    # It comes back as the standby, so that nothing moves.
    until_state(lab, victim, "standby")


def test_without_groups_entries_change_and_a_whitelist_follows(lab, connections):
    restart_controller(lab, groups=False)
    try:
        lab.wait_for_cluster()
        assert "group" not in "".join(flows(lab))
        client, server = tcp_pair()
        with client, server, Tap("sensor-a") as sensor:
            add(lab, whitelist(flow_of(client)))
            until_replicated(lab, client)
            with member_faults.link_cut(victim := member_serving(lab)):
                until_inactive(lab, victim)
                assert not sensor.has(crosses(server, client))
                assert all_alive(connections)
    finally:
        restart_controller(lab)


def test_ipv6_and_udp_survive_too(lab):
    with ExitStack() as stack:
        pairs = [udp_pair("ipv4"), udp_pair("ipv6"), tcp_pair(family="ipv6")]
        for near, far in pairs:
            crosses(stack.enter_context(near), stack.enter_context(far))
            crosses(far, near)
            until_replicated(lab, near)
        for victim in in_state(lab, "active"):
            with member_faults.link_cut(victim):
                until_inactive(lab, victim)
                for near, far in pairs:
                    crosses(far, near)
            lab.wait_for_cluster()


def test_a_silent_failure_is_found_by_heartbeat(lab, connections):
    with member_faults.hung(lab, victim := member_serving(lab)):
        until_inactive(lab, victim)
        assert states(lab)[victim.name] == "silent"
        assert all_alive(connections)


def test_with_no_standby_the_rest_share_and_with_no_member_it_fails_closed(lab, connections):
    near, far = udp_pair()
    with near, far, ExitStack() as cuts:
        crosses(near, far)
        for _ in range(2):
            cuts.enter_context(member_faults.link_cut(victim := member_serving(lab)))
            until_inactive(lab, victim)
        assert [member.share for member in lab.cluster().members if member.slots] == [1]
        assert "only 1 of 2" in lab.cluster().problem
        assert all_alive(connections)
        last = member_serving(lab)
        with pytest.raises(Refusal, match="no other member"):
            lab.api(lambda api: api.drain_member("campus", last.name))

        cuts.enter_context(member_faults.link_cut(victim := member_serving(lab)))
        until_inactive(lab, victim)
        assert "is dropped" in lab.cluster().problem
        with Tap("sensor-a") as sensor, Tap("eth0", REMOTE) as remote:
            near.send(marker := os.urandom(32))
            wait_for("the copy", lambda: sensor.has(marker))
            add(lab, bypass(flow_of(near, "udp")))
            crosses(near, far)
            assert not remote.has(marker)
    # Their entries are stale by now, and must not be applied to the connections.
    lab.wait_for_cluster()
    assert all_alive(connections)


def test_it_fails_open_only_if_told_to(lab):
    with reconfigured(lab, when_all_fail="open"), ExitStack() as cuts:
        for firewall in lab.firewalls:
            cuts.enter_context(member_faults.link_cut(firewall))
        wait_for("the last to go", lambda: "not filtered" in (lab.cluster().problem or ""))
        run("ovs-appctl", "revalidator/wait")
        near, far = udp_pair()
        with near, far:
            crosses(far, near)
            crosses(near, far)


def test_a_member_takes_back_a_connection_that_has_gone_far_elsewhere(lab):
    client, server = tcp_pair()
    with client, server:
        until_replicated(lab, client)
        first = member_serving(lab)
        with member_faults.drained(lab, first):
            stream(server, client, 40)
        until_state(lab, first, "standby")
        with member_faults.link_cut(second := member_serving(lab)):
            until_inactive(lab, second)
            assert member_serving(lab) == first
            stream(server, client, 5)


def test_a_member_that_has_only_lost_the_controller_takes_nothing_down(lab, connections):
    with member_faults.link_cut(member := member_serving(lab), "mgmt"):
        until_state(lab, member, "silent")
        assert all_alive(connections)
        until_inactive(lab, member)
        assert all_alive(connections)


def test_all_heartbeats_stopping_at_once_changes_nothing_and_a_cut_link_still_fails_over(
    lab, connections
):
    before = member_slots(lab)
    run("ip", "link", "set", "mgmt", "down")
    try:
        wait_for("silence", lambda: set(states(lab).values()) == {"silent"})
        assert "no heartbeat" in lab.cluster().problem
        assert (member_slots(lab), all_alive(connections)) == (before, True)
        with member_faults.link_cut(victim := member_serving(lab)):
            until_inactive(lab, victim)
            assert all_alive(connections)
            after = member_slots(lab)
    finally:
        run("ip", "link", "set", "mgmt", "up")
    lab.wait_for_cluster()
    assert sorted(member_slots(lab).values()) == sorted(after.values()) == sorted(before.values())


def test_a_restart_of_the_controller_keeps_the_slots_the_drains_and_the_table(lab, connections):
    with member_faults.drained(lab, member := member_serving(lab)):
        before, table = member_slots(lab), flows(lab)
        restart_controller(lab)
        wait_for("the agents", lambda: len(in_state(lab, "active")) == 2)
        assert (member_slots(lab), flows(lab), states(lab)[member.name]) == (
            before,
            table,
            "drained",
        )
        assert all_alive(connections)


def test_a_lost_group_is_put_back(lab, connections):
    table = flows(lab)
    lab.ovs.ofctl("del-groups", "border")
    wait_for("the repair", lambda: flows(lab) == table)
    assert all_alive(connections)


def test_under_openflow_1_0_one_member_has_all_of_ipv6_and_keeps_its_replicas_alive(
    lab, connections
):
    def speak(protocol):
        lab.controller.stop()
        lab.ovs.ofctl("del-flows", "border")
        run("ovs-vsctl", "set", "bridge", "border", f"protocols={protocol}")
        restart_controller(lab)

    speak("OpenFlow10")
    try:
        lab.wait_for_cluster()
        with ExitStack() as stack:
            # These addresses are in the first two slots, which different members serve.
            for address in ("2001:db8:1::11", "2001:db8:1:800::11"):
                run(
                    "ip",
                    "address",
                    "replace",
                    f"{address}/48",
                    "dev",
                    "eth0",
                    "nodad",
                    host=DTN.name,
                )
                near, far = map(stack.enter_context, udp_pair("ipv6", DTN._replace(ipv6=address)))
                crosses(near, far)
                crosses(far, near)
                until_replicated(lab, near)
                wait_until_refreshed(near, far, in_state(lab, "standby")[0])
                run("ip", "address", "delete", f"{address}/48", "dev", "eth0", host=DTN.name)
        with member_faults.link_cut(victim := member_serving(lab)):
            until_inactive(lab, victim)
            assert all_alive(connections)
    finally:
        speak("OpenFlow13")


@pytest.mark.parametrize("early", [False, True], ids=["exact", "early"])
def test_a_bypass_is_untouched_by_a_failover_and_can_still_return(lab, early, request):
    if early:
        request.getfixturevalue("early_bypass")
    name = early and add(lab, bypass(flow(None, 50902)))
    client, server = tcp_pair(50902)
    with client, server:
        name = name or add(lab, bypass(flow_of(client)))
        wait_for(
            "the replicas",
            lambda: all(3000 < timeout_of(client, f.name) <= 3600 for f in lab.firewalls),
        )
        stream(server, client, 20)
        with member_faults.link_cut(victim := member_serving(lab)):
            until_inactive(lab, victim)
            successor = member_serving(lab)
            before = successor.counted()
            stream(server, client, 20)
            assert successor.counted() - before < MIB
            lab.api(lambda api: api.revoke(name))
            run("ovs-appctl", "revalidator/wait")
            send_checked(server, client, 2 * MIB)
            assert successor.counted() - before > 2 * MIB


def test_the_demo_shows_a_failover():
    result = report_of("demo", "--scenario", "failover")
    assert (result["survived"], result["checksum_ok"]) == (result["connections"], True)
