"""Failures of a firewall cluster, under real traffic."""

import json
import os
import re
import signal
import socket
import subprocess
import urllib.request
from contextlib import ExitStack
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest

from spillway.api.client import DEFAULT_URL
from spillway.api.messages import Refusal
from spillway_lab import mishaps
from spillway_lab.crowd import Bulk, Crowd, member_serving
from spillway_lab.lab import AGENT, FOLDER, running
from spillway_lab.network import DTN, REMOTE
from spillway_lab.processes import run, wait_for
from support.clusters import (
    in_state,
    reconfigured,
    replicas,
    restart_controller,
    seats,
    settings,
    states,
    status_of,
    until_state,
    until_unseated,
)
from support.firewalls import (
    MIB,
    add,
    crosses,
    entry_of,
    flow_of,
    stream,
    sysctls,
    tcp_pair,
    timeout_of,
    udp_pair,
)
from support.hosts import Tap, make_socket, pour
from support.sites import bypass, flow, whitelist

pytestmark = pytest.mark.lab

COUNT, PORT = 96, 50950


@pytest.fixture(scope="module")
def running_lab():
    with running(replace(settings(), agent_keys='cluster.refresh = "2s"')) as lab:
        yield lab


@pytest.fixture(autouse=True)
def sound_cluster(lab):
    lab.wait_for_cluster()


@pytest.fixture
def crowd(lab, sound_cluster):
    for firewall in lab.firewalls:
        subprocess.run(
            [
                "ip",
                "netns",
                "exec",
                firewall.name,
                "conntrack",
                "-D",
                "-p",
                "tcp",
                "--dport",
                str(PORT),
            ],
            capture_output=True,
        )
    with Crowd(COUNT) as made:
        wait_for("the replicas", lambda: all(replicas(f, PORT) == COUNT for f in lab.firewalls))
        yield made


def all_alive(crowd):
    return len(crowd.alive()) == COUNT


def flows(lab):
    return sorted(lab.ovs.ofctl("--no-stats", "dump-flows", "border").splitlines())


def until_replicated(lab, end):
    wait_for("the replicas", lambda: all(entry_of(end, f.name) for f in lab.firewalls))


def wait_until_refreshed(near, far, firewall):
    lives = []

    def renewed_often():
        crosses(near, far)
        lives.append(timeout_of(near, firewall.name))
        return sum(later > earlier for earlier, later in pairwise(lives)) > 2

    wait_for("the refreshes", renewed_often)
    assert min(lives) > 0


def test_the_active_members_share_the_traffic_and_still_refuse_what_no_rule_allows(lab, crowd):
    before = {firewall: firewall.counted() for firewall in lab.firewalls}
    assert all_alive(crowd)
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
def test_a_standby_takes_over_from_a_cut_link_by_groups_alone(lab, crowd, side):
    victim, [standby], before = member_serving(lab), in_state(lab, "standby"), seats(lab)
    table, bulk = flows(lab), Bulk()
    with bulk.running(), mishaps.link_cut(victim, side):
        until_unseated(lab, victim)
        assert seats(lab)[standby.name] == before[victim.name]
        assert all_alive(crowd)
    assert bulk.whole
    assert flows(lab) == table
    # It comes back as the standby, so that nothing moves.
    until_state(lab, victim, "standby")


def test_without_groups_entries_change_and_a_whitelist_follows(lab, crowd):
    restart_controller(lab, groups=False)
    try:
        lab.wait_for_cluster()
        assert "group" not in "".join(flows(lab))
        client, server = tcp_pair()
        with client, server, Tap("sensor-a") as sensor:
            add(lab, whitelist(flow_of(client)))
            until_replicated(lab, client)
            with mishaps.link_cut(victim := member_serving(lab)):
                until_unseated(lab, victim)
                assert not sensor.has(crosses(server, client))
                assert all_alive(crowd)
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
            with mishaps.link_cut(victim):
                until_unseated(lab, victim)
                for near, far in pairs:
                    crosses(far, near)
            lab.wait_for_cluster()


def test_a_silent_failure_is_found_by_heartbeat(lab, crowd):
    with mishaps.hung(lab, victim := member_serving(lab)):
        until_unseated(lab, victim)
        assert states(lab)[victim.name] == "silent"
        assert all_alive(crowd)


def test_with_no_standby_the_rest_share_and_with_no_member_it_fails_closed(lab, crowd):
    near, far = udp_pair()
    with near, far, ExitStack() as cuts:
        crosses(near, far)
        for _ in range(2):
            cuts.enter_context(mishaps.link_cut(victim := member_serving(lab)))
            until_unseated(lab, victim)
        assert [member.share for member in lab.cluster().members if member.slots] == [1]
        assert "only 1 of 2" in lab.cluster().problem
        assert all_alive(crowd)
        last = member_serving(lab)
        with pytest.raises(Refusal, match="no other member"):
            lab.api(lambda api: api.drain_member("campus", last.name))

        cuts.enter_context(mishaps.link_cut(victim := member_serving(lab)))
        until_unseated(lab, victim)
        assert "is dropped" in lab.cluster().problem
        with Tap("sensor-a") as sensor, Tap("eth0", REMOTE) as remote:
            near.send(marker := os.urandom(32))
            wait_for("the copy", lambda: sensor.has(marker))
            add(lab, bypass(flow_of(near, "udp")))
            crosses(near, far)
            assert not remote.has(marker)
    # Their entries are stale by now, and must not be held against the connections.
    lab.wait_for_cluster()
    assert all_alive(crowd)


def test_it_fails_open_only_if_told_to(lab):
    with reconfigured(lab, when_all_fail="open"), ExitStack() as cuts:
        for firewall in lab.firewalls:
            cuts.enter_context(mishaps.link_cut(firewall))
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
        with mishaps.drained(lab, first):
            stream(server, client, 40)
        until_state(lab, first, "standby")
        with mishaps.link_cut(second := member_serving(lab)):
            until_unseated(lab, second)
            assert member_serving(lab) == first
            stream(server, client, 5)


def test_a_member_that_has_only_lost_the_controller_takes_nothing_down(lab, crowd):
    with mishaps.link_cut(member := member_serving(lab), "mgmt"):
        until_state(lab, member, "silent")
        assert all_alive(crowd)
        until_unseated(lab, member)
        assert all_alive(crowd)


def test_all_heartbeats_stopping_at_once_changes_nothing_and_a_cut_link_still_fails_over(
    lab, crowd
):
    before = seats(lab)
    run("ip", "link", "set", "mgmt", "down")
    try:
        wait_for("silence", lambda: set(states(lab).values()) == {"silent"})
        assert "no heartbeat" in lab.cluster().problem
        assert (seats(lab), all_alive(crowd)) == (before, True)
        with mishaps.link_cut(victim := member_serving(lab)):
            until_unseated(lab, victim)
            assert all_alive(crowd)
            after = seats(lab)
    finally:
        run("ip", "link", "set", "mgmt", "up")
    lab.wait_for_cluster()
    assert sorted(seats(lab).values()) == sorted(after.values()) == sorted(before.values())


def test_a_restart_of_the_controller_keeps_the_seats_the_drains_and_the_table(lab, crowd):
    with mishaps.drained(lab, member := member_serving(lab)):
        before, table = seats(lab), flows(lab)
        restart_controller(lab)
        wait_for("the agents", lambda: len(in_state(lab, "active")) == 2)
        assert (seats(lab), flows(lab), states(lab)[member.name]) == (before, table, "drained")
        assert all_alive(crowd)


def test_a_lost_group_is_put_back(lab, crowd):
    table = flows(lab)
    lab.ovs.ofctl("del-groups", "border")
    wait_for("the repair", lambda: flows(lab) == table)
    assert all_alive(crowd)


def test_the_commands_drain_restore_and_resize_and_move_no_more_than_they_must(lab, crowd):
    def spillway(*arguments):
        done = subprocess.run(
            ["spillway", *arguments], env=lab.environment, capture_output=True, text=True
        )
        return done.stdout + done.stderr

    before = seats(lab)
    assert "Resized" in spillway("firewalls", "resize", "3")
    after = seats(lab)
    assert sorted(map(len, after.values())) in ([20, 22, 22], [21, 21, 22])
    assert all(set(after[name]) < set(slots) for name, slots in before.items())
    assert all_alive(crowd)
    victim = member_serving(lab).name
    assert "Drained" in spillway("firewalls", "drain", victim)
    assert all(set(slots) > set(after[name]) for name, slots in seats(lab).items())
    assert f"campus/{victim}  drained" in spillway("status")
    assert all_alive(crowd)
    assert "Resized" in spillway("firewalls", "resize")
    assert "Restored" in spillway("firewalls", "restore", f"campus/{victim}")
    assert "there is no member fw9" in spillway("firewalls", "drain", "fw9")
    assert "at most 3" in spillway("firewalls", "resize", "4")
    assert json.loads(spillway("firewalls", "list", "--json"))["campus"]["wanted_active"] == 2


def test_a_member_is_removed_and_added_and_gets_traffic_only_with_the_state(lab, crowd):
    last = lab.firewalls[-1]
    with mishaps.drained(lab, last):
        lab.agents[last.name].stop()
    restart_controller(lab, members=2, cluster=lab.settings.cluster | {"standby": 0})
    lab.wait_for_cluster()
    assert all_alive(crowd)

    run("conntrack", "-F", host=last.name)
    with mishaps.link_cut(last, "sync"):
        restart_controller(lab, cluster=lab.settings.cluster | {"standby": 0})
        lab.agents[last.name].start()
        wait_for("its complaint", lambda: "hears no other" in (status_of(lab, last).problem or ""))
        assert (states(lab)[last.name], replicas(last, PORT)) == ("joining", 0)
    until_state(lab, last, "active")
    assert replicas(last, PORT) == COUNT
    assert all_alive(crowd)
    restart_controller(lab)


def test_a_member_that_catches_up_drops_what_was_killed_meanwhile(lab, crowd):
    [standby], (client, server) = in_state(lab, "standby"), tcp_pair(50905)
    with client, server:
        until_replicated(lab, client)
        with mishaps.link_cut(standby, "sync"):
            run("conntrack", "-D", "-p", "tcp", "--dport", 50905, host=member_serving(lab).name)
            until_state(lab, standby, "joining")
        until_state(lab, standby, "standby")
        assert entry_of(client, standby.name) is None
    assert [replicas(firewall, PORT) for firewall in lab.firewalls] == [COUNT] * 3


def test_slots_do_not_move_by_order_while_their_state_may_not_have(lab):
    victim, before = member_serving(lab), seats(lab)
    with mishaps.link_cut(victim, "sync"):
        wait_for("the warning", lambda: "not in step" in (lab.cluster().problem or ""))
        for order in (
            lambda api: api.drain_member("campus", victim.name),
            lambda api: api.resize("campus", 1),
        ):
            with pytest.raises(Refusal, match="connections would be lost"):
                lab.api(order)
        with mishaps.resized(lab, 3):
            assert seats(lab) == before


def test_connections_that_open_while_an_agent_shuts_down_survive(lab):
    victim = member_serving(lab)
    agent = lab.agents[victim.name]
    agent.process.terminate()
    wait_for(
        "it to leave", lambda: not lab.api(lambda api: api.status()).domains[0].agents[victim.name]
    )
    with Crowd(10, [DTN.ipv4]) as late:
        until_unseated(lab, victim)
        assert len(late.alive()) == 10
    assert agent.process.wait(30) == 0
    agent.start()


def test_under_openflow_1_0_one_member_has_all_of_ipv6_and_keeps_its_replicas_alive(lab, crowd):
    def speak(protocol):
        lab.controller.stop()
        lab.ovs.ofctl("del-flows", "border")
        run("ovs-vsctl", "set", "bridge", "border", f"protocols={protocol}")
        restart_controller(lab)

    speak("OpenFlow10")
    try:
        lab.wait_for_cluster()
        with ExitStack() as stack:
            # In the first slot and in the second, which have different members.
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
        with mishaps.link_cut(victim := member_serving(lab)):
            until_unseated(lab, victim)
            assert all_alive(crowd)
    finally:
        speak("OpenFlow13")


def test_conntrackd_is_started_again_and_what_it_missed_is_sent_again(lab):
    [standby] = in_state(lab, "standby")
    config = f"{FOLDER}/{standby.name}/conntrackd.conf".encode()
    [pid] = [
        int(f.parent.name)
        for f in Path("/proc").glob("[0-9]*/cmdline")
        if read(f).endswith(config + b"\0")
    ]
    os.kill(pid, signal.SIGSTOP)
    client, server = tcp_pair()
    with client, server:
        os.kill(pid, signal.SIGKILL)
        until_replicated(lab, client)
        lab.wait_for_cluster()
        with mishaps.link_cut(victim := member_serving(lab)):
            until_unseated(lab, victim)
            crosses(server, client)


def read(path):
    try:
        return path.read_bytes()
    except OSError:
        return b""


def test_replicas_outlast_their_timeouts_for_as_long_as_the_flow_does(lab):
    near, far = udp_pair()
    [standby] = in_state(lab, "standby")
    with near, far, sysctls(member_serving(lab).name, udp_timeout=8, udp_timeout_stream=8):
        crosses(near, far)
        crosses(far, near)
        until_replicated(lab, near)
        wait_until_refreshed(near, far, standby)


@pytest.mark.parametrize("early", [False, True], ids=["exact", "early"])
def test_a_bypass_is_untouched_by_a_failover_and_can_still_return(lab, early):
    name = early and add(lab, bypass(flow(None, 50902)))
    client, server = tcp_pair(50902)
    with client, server:
        name = name or add(lab, bypass(flow_of(client)))
        wait_for(
            "the replicas",
            lambda: all(3000 < timeout_of(client, f.name) <= 3600 for f in lab.firewalls),
        )
        stream(server, client, 20)
        with mishaps.link_cut(victim := member_serving(lab)):
            until_unseated(lab, victim)
            heir = member_serving(lab)
            before = heir.counted()
            stream(server, client, 20)
            assert heir.counted() - before < MIB
            lab.api(lambda api: api.revoke(name))
            run("ovs-appctl", "revalidator/wait")
            pour(server, client, 2 * MIB)
            assert heir.counted() - before > 2 * MIB


def test_only_the_member_that_serves_a_marked_connection_shunts_it(lab):
    for firewall in lab.firewalls:
        run(*AGENT, "rules", "--lan", "inside", "--wan", "outside", "--apply", host=firewall.name)
        run(
            "nft",
            "add rule inet spillway shunt_policy tcp dport 50910 goto shunt",
            host=firewall.name,
        )
    client, server = tcp_pair(50910)
    with client, server:
        wait_for("the shunt", lambda: lab.api(lambda api: api.shunts()))
        wait_for(
            "the marks",
            lambda: all(
                "mark=1897988096" in (entry_of(client, f.name) or []) for f in lab.firewalls
            ),
        )
        # Each agent then lists its marked entries.
        restart_controller(lab)
        lab.wait_for_cluster()
        assert [shunt.client for shunt in lab.api(lambda api: api.shunts())] == [
            member_serving(lab).name
        ]


def test_a_sensor_move_changes_no_slot(lab, crowd):
    before = seats(lab)
    lab.api(lambda api: api.drain("campus", "a"))
    counted = {firewall: firewall.counted() for firewall in lab.firewalls}
    near, far = udp_pair()
    with near, far, Tap("sensor-b") as sensor:
        run("ovs-appctl", "revalidator/wait")
        marker = crosses(near, far, 5000)
        wait_for("the copy", lambda: sensor.has(marker))
    assert [f for f in lab.firewalls if f.counted() >= counted[f] + 5000] == [member_serving(lab)]
    assert (seats(lab), all_alive(crowd)) == (before, True)
    lab.api(lambda api: api.restore("campus", "a"))


def test_sustained_load_shows_as_a_need_in_status_and_in_a_metric(lab):
    def metrics():
        headers = {"Authorization": f"Bearer {lab.token}"}
        with urllib.request.urlopen(
            urllib.request.Request(f"{DEFAULT_URL}/metrics", headers=headers)
        ) as reply:
            return reply.read().decode()

    with reconfigured(lab, capacity="5M", sustain="1s"):
        with Bulk().running():
            wait_for("a need for more", lambda: lab.cluster().need > 0)
            assert re.search(r'spillway_cluster_members_needed{domain="campus"} [1-9]', metrics())
        wait_for("a need for fewer", lambda: lab.cluster().need == -1)
        assert 'spillway_cluster_members_needed{domain="campus"} -1' in metrics()


def test_only_members_reach_conntrackd(lab):
    first, second, _ = lab.firewalls
    count = (
        "chain c { type filter hook input priority 0; udp dport 3780 udp length 1008 counter; };"
    )
    run("nft", f"table inet passed {{ {count} }}", host=first.name)
    run("ip", "address", "add", "10.255.1.99/24", "dev", "sync", host=second.name)
    sources = [
        ("10.255.1.99", "sync"),
        (second.address_on("mgmt"), "mgmt"),
        (second.address_on("sync"), "sync"),
    ]
    for source, side in sources:
        with make_socket(second, source, 0, socket.SOCK_DGRAM) as sender:
            sender.sendto(bytes(1000), (first.address_on(side), 3780))
    wait_for(
        "the last", lambda: "packets 0" not in run("nft", "list table inet passed", host=first.name)
    )
    assert "packets 1 " in run("nft", "list table inet passed", host=first.name)


def test_the_demo_shows_a_failover():
    result = json.loads(run("spillway", "demo", "--scenario", "failover", "--json"))
    assert (result["survived"], result["checksum_ok"]) == (result["connections"], True)
