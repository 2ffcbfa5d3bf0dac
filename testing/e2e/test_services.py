"""Many short connections under the shipped policy for object stores, from Zeek to the firewall."""

from contextlib import ExitStack

import pytest

from spillway.api.holds import HoldRequest
from spillway_lab.lab import Settings, running, zeek_examples
from spillway_lab.network import DTN, FIREWALL, REMOTE
from spillway_lab.processes import run, wait_for
from support.hosts import connect, send_checked
from support.transfers import wait_for_row

pytestmark = [pytest.mark.lab, pytest.mark.zeek, pytest.mark.slow]

OBJECT = 2_000_000


@pytest.fixture(scope="module")
def running_lab():
    with running(Settings(policy=zeek_examples() / "s3.zeek", firewall_mbps=None)) as lab:
        yield lab


def open_to_store(port=443):
    return connect(DTN, DTN.ipv4, REMOTE, REMOTE.ipv4, port)


def fetch(lab, ends=None):
    """Fetch one object, and return whether it avoided the firewall."""
    with ExitStack() as stack:
        client, server = ends or map(stack.enter_context, open_to_store())
        before = lab.network.firewall_bytes()
        send_checked(server, client, OBJECT)
        return lab.network.firewall_bytes() - before < OBJECT / 10


def earn_bypass(lab):
    wait_for("the service's bypass", lambda: fetch(lab))
    [shunt] = wait_for("its confirmation", lambda: lab.api(lambda api: api.shunts()))
    assert str(shunt.match) == "tcp 192.0.2.10:* 198.51.100.20:443"
    return shunt


def test_each_handshake_and_close_still_reaches_the_firewall_and_the_sensors(lab):
    shunt = earn_bypass(lab)
    client, server = open_to_store()
    with client, server:
        port = client.getsockname()[1]
        assert fetch(lab, (client, server))

    def entry():
        return run("conntrack", "-L", "-p", "tcp", "--sport", port, host=FIREWALL)

    wait_for("the firewall to see the close", lambda: "LAST_ACK" in entry())
    [row] = wait_for("conn.log", lambda: [r for r in lab.log("conn") if r["id.orig_p"] == port])
    assert (row["spillway_shunt"], row["resp_bytes"]) == (shunt.id, OBJECT)
    assert "spillway_bytes" not in row
    assert row["history"].startswith("Sh")
    assert [each for each in lab.log("weird") if each.get("uid") == row["uid"]] == []

    refusal = "insert rule inet firewall forward ct state new tcp dport 443 counter drop"
    run("nft", refusal, host=FIREWALL)
    try:
        command = "timeout", 1, "bash", "-c", f": </dev/tcp/{REMOTE.ipv4}/443"
        assert lab.spawn("refused", *command, host=DTN.name).process.wait() == 124
    finally:
        rules = run("nft", "-a", "list chain inet firewall forward", host=FIREWALL)
        handle = next(line for line in rules.splitlines() if "dport 443" in line).split()[-1]
        run("nft", f"delete rule inet firewall forward handle {handle}", host=FIREWALL)


def test_a_hold_returns_open_connections_to_the_firewall_until_it_is_released(lab):
    shunt = earn_bypass(lab)
    with ExitStack() as stack:
        pairs = [tuple(map(stack.enter_context, open_to_store())) for _ in range(5)]
        assert all(fetch(lab, ends) for ends in pairs)
        request = HoldRequest(target="s3", reason="a drill", duration=600)
        lab.api(lambda api: api.hold("drill", request))
        assert not any(fetch(lab, ends) for ends in pairs)
        ended = wait_for_row(lab.log, "ended", shunt_id=shunt.id, code="held")
        assert ended["bytes"] > 0
        lab.api(lambda api: api.release_hold("drill"))
        wait_for("a new bypass", lambda: fetch(lab, pairs[0]))
        assert earn_bypass(lab).id != shunt.id


def test_a_revoke_lasts_and_rules_out_exact_bypasses_too(lab):
    shunt = earn_bypass(lab)
    lab.api(lambda api: api.revoke(shunt.id, client=shunt.client))
    client, server = open_to_store()
    with client, server:
        assert not any(fetch(lab, (client, server)) for _ in range(12))
    assert lab.api(lambda api: api.shunts()) == []


def test_a_restarted_zeek_keeps_the_service(lab):
    shunt = earn_bypass(lab)
    lab.zeek.stop()
    lab.zeek.start()
    wait_for_row(lab.log, "kept", shunt_id=shunt.id)
    assert earn_bypass(lab).id == shunt.id
