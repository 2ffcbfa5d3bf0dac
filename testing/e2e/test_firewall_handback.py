"""Connections that come back from a bypass to a strict firewall, with the agent and without."""

import subprocess
from collections import Counter

import pytest

from spillway.api.holds import HoldRequest
from spillway_firewall.refresher import MAX_PER_MATCH
from spillway_lab import gridftp
from spillway_lab.lab import ALLOWED, DOWNLOADS, Settings, running
from spillway_lab.network import DTN, FIREWALL, REMOTE
from spillway_lab.processes import run, wait_for
from support.daemons import agent_stopped, controller_stopped, frozen, reload
from support.firewalls import (
    MIB,
    abort,
    add,
    crosses,
    entry_of,
    flow_of,
    stream_past_firewall,
    survives,
    sysctls,
    tcp_pair,
    timeout_of,
    udp_pair,
)
from support.hosts import make_socket
from support.sites import bypass, flow
from support.transfers import slow_download

pytestmark = [pytest.mark.lab, pytest.mark.slow]

with_and_without = pytest.mark.parametrize("agent", [True, False], ids=["agent", "control"])


@pytest.fixture(scope="module")
def running_lab():
    with running(Settings(zeek=False, rtt_ms=0, firewall_mbps=None)) as lab:
        # The longer wait keeps a busy machine from making an agent seem hung.
        reload(lab, lambda config: config["domains"]["campus"].update(return_wait="1s"))
        yield lab


def revoke(lab, name):
    return lab.api(lambda api: api.revoke(name))


def until_ended(lab, name):
    return wait_for("its end", lambda: lab.api(lambda api: api.get(name)).reason)


@pytest.mark.parametrize(
    ("agent", "ending", "family", "speaker"),
    [
        (True, "revoked", "ipv4", "client"),
        (True, "revoked", "ipv4", "server"),
        (True, "revoked", "ipv6", "server"),
        (True, "deadline", "ipv4", "server"),
        (True, "deadline", "ipv6", "client"),
        (True, "idle", "ipv4", "client"),
        (True, "idle", "ipv6", "server"),
        # Without the agent the connection stalls, which shows that the test can fail.
        (False, "revoked", "ipv4", "server"),
        (False, "deadline", "ipv6", "client"),
    ],
)
def test_a_connection_carries_on_however_its_bypass_ends(lab, agent, ending, family, speaker):
    client, server = tcp_pair(family=family)
    with agent_stopped(lab, not agent), client, server:
        name = add(lab, bypass(flow_of(client), idle_timeout=3 if ending == "idle" else None))
        stream_past_firewall(lab, server, client)
        if ending == "revoked":
            assert ("does not answer" in revoke(lab, name).warning) != agent
        elif ending == "deadline":
            lab.api(lambda api: api.renew(name, 0.2))
        assert ending in until_ended(lab, name)
        ends = (client, server) if speaker == "client" else (server, client)
        assert survives(lab, *ends) == agent


@with_and_without
@pytest.mark.parametrize("family", ["ipv4", "ipv6"])
@pytest.mark.usefixtures("early_bypass")
def test_also_when_the_handshakes_last_packet_was_bypassed(lab, agent, family):
    early = bypass(flow(None, 50902, getattr(DTN, family), getattr(REMOTE, family)))
    with agent_stopped(lab, not agent), sysctls(tcp_timeout_syn_recv=4):
        name = add(lab, early)
        client, server = tcp_pair(50902, family)
        witness, other = tcp_pair(50903, family)
        with client, server, witness, other:
            stream_past_firewall(lab, server, client)
            # Without the agent, the client's entry expires before the witness's does.
            run(
                "conntrack",
                "-U",
                "-f",
                family,
                "-p",
                "tcp",
                "--dport",
                50903,
                "-t",
                5,
                host=FIREWALL,
            )
            wait_for("the timeout", lambda: entry_of(witness) is None)
            assert ("ESTABLISHED" in (entry_of(client) or [])) == agent
            revoke(lab, name)
            assert survives(lab, server, client) == agent


@with_and_without
@pytest.mark.usefixtures("early_bypass")
def test_an_early_bypass_also_covers_the_connections_that_were_there_before(lab, agent):
    client, server = tcp_pair(50904)
    with agent_stopped(lab, not agent), client, server:
        # The bypass names the connection's ends the other way round.
        name = add(lab, bypass(flow(50904, None, REMOTE.ipv4, DTN.ipv4)))
        stream_past_firewall(lab, client, server)
        revoke(lab, name)
        assert survives(lab, client, server) == agent


@with_and_without
def test_also_after_more_than_2_gib_and_then_a_reset_gets_through(lab, agent):
    client, server = tcp_pair()
    with agent_stopped(lab, not agent), client, server:
        name = add(lab, bypass(flow_of(client)))
        # The sequence numbers advance by more than half of their range, so to the firewall they
        # seem to have gone backwards. Any further 4 GiB would look the same to it.
        stream_past_firewall(lab, server, client, 2100)
        revoke(lab, name)
        assert survives(lab, server, client) == agent
        if agent:
            abort(server)
            with pytest.raises(ConnectionResetError):
                client.recv(1)


@with_and_without
def test_a_udp_flow_is_kept_alive_for_the_side_that_could_not_open_it(lab, agent):
    with agent_stopped(lab, not agent), sysctls(udp_timeout=3, udp_timeout_stream=3):
        (near, far), (witness, other) = udp_pair(), udp_pair()
        with near, far, witness, other:
            crosses(near, far)
            crosses(far, near)
            name = add(lab, bypass(flow_of(near, "udp")))
            crosses(witness, other)
            wait_for("the timeout", lambda: entry_of(witness) is None)
            revoke(lab, name)
            run("ovs-appctl", "revalidator/wait")
            denied = lab.network.firewall_bytes("denied")
            if agent:
                crosses(far, near)
            else:
                far.send(bytes(3000))
                wait_for("the drop", lambda: lab.network.firewall_bytes("denied") >= denied + 3000)


@with_and_without
@pytest.mark.usefixtures("early_bypass")
def test_a_gridftp_transfer_that_is_revoked_midway_arrives_whole(lab, agent):
    with agent_stopped(lab, not agent), slow_download(ALLOWED / "long", 100_000_000) as download:
        name = add(lab, bypass(flow(None, download.port)))
        download.read_until(60_000_000)
        revoke(lab, name)
        denied = lab.network.firewall_bytes("denied")
        if agent:
            assert download.finish()
        else:
            download.hurry()
            wait_for("drops", lambda: lab.network.firewall_bytes("denied") > denied + 100)
            assert len(download.received) < 100_000_000


@pytest.mark.usefixtures("early_bypass")
def test_parallel_globus_streams_come_back_too(lab):
    source = gridftp.make_file(ALLOWED / "parallel", 400_000_000)
    name = add(lab, bypass(flow(None, 50700)))
    copy = lab.download(source, "-p", "4", ports="50700,50700")
    target = DOWNLOADS / source.name
    wait_for("a good start", lambda: target.exists() and target.stat().st_size > 60_000_000)
    with frozen(copy.client):
        before = lab.network.firewall_bytes()
        revoke(lab, name)
    copy.wait()
    assert gridftp.same_checksum(source, target)
    assert lab.network.firewall_bytes() - before > MIB
    source.unlink()
    target.unlink()


def test_a_bypass_that_the_switch_ends_while_the_controller_is_dead(lab):
    client, server = tcp_pair()
    with client, server:
        name = add(lab, bypass(flow_of(client)))
        stream_past_firewall(lab, server, client)
        lab.api(lambda api: api.renew(name, 2))
        with controller_stopped(lab):
            port = f"tp_src={client.getsockname()[1]}"
            wait_for("its end", lambda: port not in lab.ovs.ofctl("dump-flows", "border"))
            assert survives(lab, server, client)


def test_an_agent_that_was_away_for_the_whole_bypass_saves_the_stalled_connection(lab):
    client, server = tcp_pair()
    with client, server:
        with agent_stopped(lab):
            name = add(lab, bypass(flow_of(client)))
            stream_past_firewall(lab, server, client)
            revoke(lab, name)
        wait_for("the agent's work", lambda: 300 < timeout_of(client) <= 3600)
        assert survives(lab, server, client)


def test_a_hung_agent_holds_up_neither_a_bypass_nor_its_revoke(lab):
    client, server = tcp_pair()
    with client, server:
        with frozen(lab.agent):
            name = add(lab, bypass(flow_of(client)))
            stream_past_firewall(lab, server, client)
            outcome = revoke(lab, name)
            assert (outcome.confirmed, "firewall does not answer" in outcome.warning) == (
                True,
                True,
            )
        assert survives(lab, server, client)


def test_an_entry_is_left_with_a_finite_timeout_unless_another_bypass_covers_it(lab):
    near, far = udp_pair()
    with near, far:
        crosses(near, far)
        crosses(far, near)
        exact = add(lab, bypass(flow_of(near, "udp")))
        wide = add(lab, bypass(flow(None, None, proto="udp")))
        revoke(lab, exact)
        assert 3000 < timeout_of(near) <= 3600
        revoke(lab, wide)
        assert 0 < timeout_of(near) <= 120


def test_one_bypass_keeps_only_so_many_entries_and_the_log_says_so(lab):
    def lives():
        listing = run("conntrack", "-L", "-p", "udp", "-d", "198.51.100.98", host=FIREWALL)
        return [int(line.split()[2]) for line in listing.splitlines()]

    entry = f"-I -p udp -s {DTN.ipv4} -d 198.51.100.98 --sport 9000 -t 100 -u SEEN_REPLY --dport"
    entries = "".join(f"{entry} {10_000 + n}\n" for n in range(MAX_PER_MATCH + 10))
    run("conntrack", "-R", "-", host=FIREWALL, stdin=entries)
    add(lab, bypass(flow(9000, None, resp_h="198.51.100.98", proto="udp")))
    wait_for("the warning", lambda: lab.agent.has_said("too many connections to keep"))
    assert Counter(life > 3000 for life in lives()) == {True: MAX_PER_MATCH, False: 10}


@pytest.mark.usefixtures("early_bypass")
def test_the_agent_makes_no_state_for_what_the_firewall_has_not_admitted(lab):
    with make_socket(DTN, DTN.ipv4, 8000) as server, make_socket(REMOTE, REMOTE.ipv4) as client:
        server.listen()
        port = client.getsockname()[1]
        names = [add(lab, bypass(flow(p, 8000, REMOTE.ipv4, DTN.ipv4))) for p in (port, None)]
        denied = lab.network.firewall_bytes("denied")
        client.setblocking(False)
        client.connect_ex((DTN.ipv4, 8000))
        wait_for("the refusal", lambda: lab.network.firewall_bytes("denied") > denied)
        assert [revoke(lab, name).status for name in names] == ["ended"] * 2
        assert "dport=8000" not in run("conntrack", "-L", host=FIREWALL)


@pytest.mark.usefixtures("early_bypass")
def test_an_unanswered_syn_does_not_become_a_connection(lab):
    with make_socket(DTN, DTN.ipv4) as client:
        # No host has this address, but its neighbour is known, so the SYN crosses the firewall.
        run(
            "ip",
            "neigh",
            "replace",
            "198.51.100.99",
            "lladdr",
            "02:00:00:00:00:99",
            "dev",
            "eth0",
            host=DTN.name,
        )
        name = add(lab, bypass(flow(None, 8001, resp_h="198.51.100.99")))
        client.setblocking(False)
        client.connect_ex(("198.51.100.99", 8001))
        wait_for("the SYN", lambda: "dport=8001" in run("conntrack", "-L", host=FIREWALL))
        revoke(lab, name)
        assert "SYN_SENT" in run("conntrack", "-L", "-p", "tcp", "--dport", 8001, host=FIREWALL)


def test_status_and_the_cli_warn_while_the_agent_is_away(lab):
    def spillway(*arguments):
        done = subprocess.run(
            ["spillway", *arguments],
            env=lab.environment,
            capture_output=True,
            text=True,
            check=True,
        )
        return done.stdout + done.stderr

    assert "stall" not in spillway("status")
    with agent_stopped(lab):
        assert "may stall" in spillway("status")
        assert "may stall" in spillway("shunts", "remove", add(lab, bypass()))


def test_a_connection_carries_on_when_a_hold_ends_its_bypass_among_many(lab):
    async def add_others(api):
        for n in range(60):
            await api.request(f"among{n}", bypass(flow(n + 1, 9, DTN.ipv4, REMOTE.ipv4)))

    client, server = tcp_pair()
    with client, server:
        lab.api(add_others)
        add(lab, bypass(flow_of(client)))
        stream_past_firewall(lab, server, client)
        lab.api(lambda api: api.hold("many", HoldRequest(target="all", duration=600)))
        wait_for("the hold", lambda: lab.api(lambda api: api.holds()).holds[0].confirmed)
        lab.api(lambda api: api.release_hold("many"))
        assert survives(lab, server, client)
