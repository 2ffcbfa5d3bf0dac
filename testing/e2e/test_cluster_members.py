"""How members join, leave and stay synchronised with a cluster, under real traffic."""

import json
import os
import re
import signal
import socket
import subprocess
import tomllib
import urllib.request
from dataclasses import replace
from pathlib import Path

import pytest
import tomli_w

from spillway.api.client import DEFAULT_URL
from spillway.api.messages import Refusal
from spillway_lab import member_faults
from spillway_lab.lab import AGENT, FOLDER, running
from spillway_lab.network import DTN
from spillway_lab.processes import run, wait_for
from spillway_lab.traffic import BulkTransfer, OpenConnections, member_serving
from support.clusters import (
    COUNT,
    PORT,
    all_alive,
    in_state,
    member_slots,
    reconfigured,
    replicas,
    restart_controller,
    settings,
    states,
    status_of,
    until_inactive,
    until_replicated,
    until_state,
    wait_until_refreshed,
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
from support.hosts import Tap, make_socket, send_checked
from support.sites import bypass

pytestmark = [pytest.mark.lab, pytest.mark.slow]


@pytest.fixture(scope="module")
def running_lab():
    # One test moves the node to another sensor.
    with running(
        replace(settings(), second_sensor=True, agent_keys='cluster.refresh = "2s"')
    ) as lab:
        yield lab


@pytest.fixture(autouse=True)
def healthy_cluster(lab):
    lab.wait_for_cluster()


def test_the_commands_drain_restore_and_resize_and_move_no_more_than_they_must(lab, connections):
    def spillway(*arguments):
        done = subprocess.run(
            ["spillway", *arguments], env=lab.environment, capture_output=True, text=True
        )
        return done.stdout + done.stderr

    before = member_slots(lab)
    assert "Resized" in spillway("firewalls", "resize", "3")
    after = member_slots(lab)
    assert sorted(map(len, after.values())) in ([20, 22, 22], [21, 21, 22])
    assert all(set(after[name]) < set(slots) for name, slots in before.items())
    assert all_alive(connections)
    victim = member_serving(lab).name
    assert "Drained" in spillway("firewalls", "drain", victim)
    assert all(set(slots) > set(after[name]) for name, slots in member_slots(lab).items())
    assert f"campus/{victim}  drained" in spillway("status")
    assert all_alive(connections)
    assert "Resized" in spillway("firewalls", "resize")
    assert "Restored" in spillway("firewalls", "restore", f"campus/{victim}")
    assert "there is no member fw9" in spillway("firewalls", "drain", "fw9")
    assert "at most 3" in spillway("firewalls", "resize", "4")
    assert json.loads(spillway("firewalls", "list", "--json"))["campus"]["wanted_active"] == 2


def test_a_member_is_removed_and_added_and_gets_traffic_only_with_the_state(lab, connections):
    last = lab.firewalls[-1]
    with member_faults.drained(lab, last):
        lab.agents[last.name].stop()
    restart_controller(lab, members=2, cluster=lab.settings.cluster | {"standby": 0})
    lab.wait_for_cluster()
    assert all_alive(connections)

    run("conntrack", "-F", host=last.name)
    with member_faults.link_cut(last, "sync"):
        restart_controller(lab, cluster=lab.settings.cluster | {"standby": 0})
        lab.agents[last.name].start()
        wait_for("its complaint", lambda: "hears no other" in (status_of(lab, last).problem or ""))
        assert (states(lab)[last.name], replicas(last, PORT)) == ("joining", 0)
    until_state(lab, last, "active")
    assert replicas(last, PORT) == COUNT
    assert all_alive(connections)
    restart_controller(lab)


def test_a_member_that_catches_up_drops_what_was_killed_meanwhile(lab, connections):
    [standby], (client, server) = in_state(lab, "standby"), tcp_pair(50905)
    with client, server:
        until_replicated(lab, client)
        with member_faults.link_cut(standby, "sync"):
            run("conntrack", "-D", "-p", "tcp", "--dport", 50905, host=member_serving(lab).name)
            until_state(lab, standby, "joining")
        until_state(lab, standby, "standby")
        assert entry_of(client, standby.name) is None
    assert [replicas(firewall, PORT) for firewall in lab.firewalls] == [COUNT] * 3


def test_slots_do_not_move_for_an_operator_while_their_state_may_be_missing(lab):
    victim, before = member_serving(lab), member_slots(lab)
    with member_faults.link_cut(victim, "sync"):
        wait_for("the warning", lambda: "not synchronised" in (lab.cluster().problem or ""))
        for order in (
            lambda api: api.drain_member("campus", victim.name),
            lambda api: api.resize("campus", 1),
        ):
            with pytest.raises(Refusal, match="connections would be lost"):
                lab.api(order)
        with member_faults.resized(lab, 3):
            assert member_slots(lab) == before


def test_connections_that_open_while_an_agent_shuts_down_survive(lab):
    victim = member_serving(lab)
    agent = lab.agents[victim.name]
    agent.process.terminate()
    wait_for(
        "it to leave", lambda: not lab.api(lambda api: api.status()).domains[0].agents[victim.name]
    )
    with OpenConnections(10, [DTN.ipv4]) as late:
        until_inactive(lab, victim)
        assert len(late.alive()) == 10
    assert agent.process.wait(30) == 0
    agent.start()


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "hung"])
def test_conntrackd_is_started_again_and_what_it_missed_is_sent_again(lab, fate):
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
        os.kill(pid, fate)
        until_replicated(lab, client)
        lab.wait_for_cluster()
        with member_faults.link_cut(victim := member_serving(lab)):
            until_inactive(lab, victim)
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


def test_a_sensor_move_changes_no_slot(lab, connections):
    before = member_slots(lab)
    lab.api(lambda api: api.drain("campus", "a"))
    counted = {firewall: firewall.counted() for firewall in lab.firewalls}
    near, far = udp_pair()
    with near, far, Tap("sensor-b") as sensor:
        run("ovs-appctl", "revalidator/wait")
        marker = crosses(near, far, 5000)
        wait_for("the copy", lambda: sensor.has(marker))
    assert [f for f in lab.firewalls if f.counted() >= counted[f] + 5000] == [member_serving(lab)]
    assert (member_slots(lab), all_alive(connections)) == (before, True)
    lab.api(lambda api: api.restore("campus", "a"))


def test_sustained_load_shows_as_a_need_in_status_and_in_a_metric(lab):
    def metrics():
        headers = {"Authorization": f"Bearer {lab.token}"}
        with urllib.request.urlopen(
            urllib.request.Request(f"{DEFAULT_URL}/metrics", headers=headers)
        ) as reply:
            return reply.read().decode()

    with reconfigured(lab, capacity="5M", sustain="1s"):
        with BulkTransfer().running():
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


def test_a_member_that_is_left_as_the_only_firewall_serves_every_address(lab):
    [last], config = in_state(lab, "standby"), FOLDER / "spillway.toml"
    agent, site = lab.agents[last.name], tomllib.loads(config.read_text())
    campus = site["domains"]["campus"]
    for other in campus.pop("cluster")["members"].keys() - {last.name}:
        del site["clients"][other]
    campus["firewall"] = {"lan_port": last.lan_port, "wan_port": last.wan_port}
    campus["return_wait"] = "5s"
    joined = agent.output().count("in step")
    lab.controller.stop()
    config.write_text(tomli_w.dumps(site))
    lab.controller.start()
    try:
        lab.wait_for_switch()
        wait_for("the agent", lambda: agent.output().count("in step") > joined)
        run("ovs-appctl", "revalidator/wait")
        client, server = tcp_pair()
        with client, server:
            name = add(lab, bypass(flow_of(client)))
            wait_for("its keeping", lambda: 3000 < timeout_of(client, last.name) <= 3600)
            stream(server, client, 20)
            assert lab.api(lambda api: api.revoke(name)).warning == ""
            run("ovs-appctl", "revalidator/wait")
            send_checked(server, client, MIB)
    finally:
        restart_controller(lab)
