"""Connections that come back from a standing bypass to a strict firewall."""

from contextlib import ExitStack, contextmanager

import pytest

from spillway.api.holds import HoldRequest
from spillway_firewall.refresher import MAX_PER_STANDING
from spillway_lab.lab import Settings, running
from spillway_lab.network import DTN, FIREWALL, REMOTE
from spillway_lab.processes import run, wait_for
from support.daemons import agent_stopped, reload
from support.firewalls import stream_past_firewall, survives, tcp_pair, timeout_of
from support.hosts import connect

pytestmark = pytest.mark.lab

# The port is odd, so no mask joins it with the next, and the switch's table shows its number.
PORT = 50971


@pytest.fixture(scope="module")
def running_lab():
    with running(Settings(zeek=False, rtt_ms=0, firewall_mbps=None)) as lab:
        yield lab


@pytest.fixture(autouse=True)
def no_standing_bypass_afterwards(lab):
    yield
    configure(lab, standing_bypasses={}, observe_only=False)


def configure(lab, **keys):
    reload(lab, lambda config: config["domains"]["campus"].update(keys))
    lab.wait_for_switch()
    run("ovs-appctl", "revalidator/wait")


def stand(lab, host=DTN.ipv4, side="peer", **keys):
    bypass = {"host": host, "proto": "tcp", "ports": [f"{PORT}-{PORT + 1}"], "side": side}
    configure(lab, standing_bypasses={"perfsonar": bypass | keys})
    until_installed(lab)


def until_installed(lab):
    wait_for("the switch", lambda: f"={PORT}" in lab.ovs.ofctl("dump-flows", "border"))
    run("ovs-appctl", "revalidator/wait")


def until_withdrawn(lab):
    wait_for("the switch", lambda: f"={PORT}" not in lab.ovs.ofctl("dump-flows", "border"))


def is_kept(end):
    return 300 < timeout_of(end) <= 3600


@contextmanager
def held(lab):
    lab.api(lambda api: api.hold("drill", HoldRequest(target="all", duration=600)))
    try:
        until_withdrawn(lab)
        yield
    finally:
        lab.api(lambda api: api.release_hold("drill"))
        until_installed(lab)


@pytest.mark.parametrize(
    ("ending", "family"),
    [("hold", "ipv4"), ("hold", "ipv6"), ("removal", "ipv4"), ("observe_only", "ipv4")],
)
def test_connections_from_before_it_and_from_under_it_carry_on(lab, ending, family):
    with ExitStack() as stack:
        pairs = [tcp_pair(PORT, family)]
        stand(lab, getattr(DTN, family))
        pairs.append(tcp_pair(PORT + 1, family))
        for client, server in pairs:
            stream_past_firewall(lab, stack.enter_context(server), stack.enter_context(client))
        if ending == "hold":
            stack.enter_context(held(lab))
        elif ending == "removal":
            configure(lab, standing_bypasses={})
        else:
            configure(lab, observe_only=True)
        until_withdrawn(lab)
        assert [survives(lab, server, client) for client, server in pairs] == [True, True]


def test_a_connection_that_opens_under_one_hold_survives_the_next(lab):
    stand(lab, side="host")
    with held(lab):
        client, server = connect(REMOTE, REMOTE.ipv4, DTN, DTN.ipv4, PORT)
    with client, server:
        stream_past_firewall(lab, server, client)
        with held(lab):
            assert survives(lab, server, client)


def test_a_connection_carries_on_when_the_switch_loses_its_table(lab):
    stand(lab)
    client, server = tcp_pair(PORT)
    with client, server:
        stream_past_firewall(lab, server, client)
        lab.controller.stop()
        try:
            lab.ovs.ofctl("del-flows", "border", "tcp")
            until_withdrawn(lab)
            assert survives(lab, server, client)
        finally:
            lab.controller.start()
            lab.wait_for_switch()


def test_a_connection_that_opens_before_the_switch_learns_of_the_removal_carries_on(lab):
    stand(lab)
    with ExitStack() as stack:
        cut = "chain c { type filter hook input priority 0; tcp dport 6653 reject with tcp reset; }"
        run("nft", f"table inet cut {{ {cut}; }}")
        try:
            wait_for("its loss", lambda: lab.api(lambda a: a.status()).switches[0].state != "ready")
            reload(lab, lambda config: config["domains"]["campus"].pop("standing_bypasses"))
            client, server = map(stack.enter_context, tcp_pair(PORT))
            stream_past_firewall(lab, server, client)
        finally:
            run("nft", "delete table inet cut")
        until_withdrawn(lab)
        assert survives(lab, server, client)


def test_an_agent_that_was_away_at_the_removal_saves_the_connection(lab):
    client, server = tcp_pair(PORT)
    with client, server:
        with agent_stopped(lab):
            stand(lab)
            stream_past_firewall(lab, server, client, 8)
            configure(lab, standing_bypasses={})
        wait_for("the agent's work", lambda: is_kept(client))
        assert survives(lab, server, client)


def test_other_connections_of_the_host_stay_strict(lab):
    stand(lab, side="host")
    with ExitStack() as stack:
        other, _ = map(stack.enter_context, tcp_pair(PORT))
        covered, _ = map(stack.enter_context, connect(REMOTE, REMOTE.ipv4, DTN, DTN.ipv4, PORT))
        wait_for("the agent's work", lambda: is_kept(covered))
        assert timeout_of(other) > 3600


def test_a_hold_warns_only_of_connections_that_cannot_come_back(lab):
    def warnings():
        return lab.api(lambda api: api.preview_hold("all")).warnings

    stand(lab)
    assert warnings() == []
    with agent_stopped(lab):
        assert "agent firewall does not answer" in warnings()[0]
    stand(lab, allow_syn=True)
    assert "with allow_syn" in warnings()[0]


def test_the_oldest_connections_make_room_for_new_ones(lab):
    def kept():
        listing = run("conntrack", "-L", "-p", "tcp", "-d", "198.51.100.98", host=FIREWALL)
        return sum(300 < int(line.split()[2]) <= 3600 for line in listing.splitlines())

    entry = f"-I -p tcp -s {DTN.ipv4} -d 198.51.100.98 --dport {PORT} --state ESTABLISHED"
    ports = range(1, MAX_PER_STANDING + 1)
    entries = "".join(f"{entry} -t 9000 -u SEEN_REPLY --sport {port}\n" for port in ports)
    run("conntrack", "-R", "-", host=FIREWALL, stdin=entries)
    stand(lab)
    wait_for("the agent's work", lambda: kept() >= MAX_PER_STANDING - 20)
    client, server = tcp_pair(PORT)
    with client, server:
        stream_past_firewall(lab, server, client, 8)
        with held(lab):
            assert survives(lab, server, client)
    assert kept() < MAX_PER_STANDING
