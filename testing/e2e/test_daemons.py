"""The daemons as a site runs them: over TLS, with JSON logs, a unit's rights, and real signals."""

import json
import re
import signal
import socket
import sys
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path

import pytest

from spillway.api.firewall import digest_of
from spillway.api.tokens import new_token, token_digest
from spillway_lab.firewall import CONTROLLER_ADDRESS, RULES
from spillway_lab.lab import AGENT, FOLDER, running
from spillway_lab.processes import run, wait_for
from spillway_lab.traffic import OpenConnections, repeating
from support.certificates import SECURE_URL, turn_tls_on
from support.clusters import member_slots, settings, states, until_replicated
from support.daemons import reload
from support.firewalls import add, crosses, flow_of, stream, tcp_pair, udp_pair
from support.sites import REPOSITORY, bypass

pytestmark = pytest.mark.lab

_SO_RCVBUFFORCE = 33


def as_its_unit():
    """Return a command prefix that leaves root only the rights that the agent's unit gives."""
    unit = (REPOSITORY / "packaging/systemd/spillway-firewall.service").read_text()

    def granted(key):
        names = re.search(f"^{key}=(.*)", unit, re.MULTILINE)[1].lower().split()
        return ",".join(["-all", *(f"+{name.removeprefix('cap_')}" for name in names)])

    return (
        "setpriv",
        "--no-new-privs",
        "--securebits=+noroot,+noroot_locked",
        f"--bounding-set={granted('CapabilityBoundingSet')}",
        f"--inh-caps={granted('AmbientCapabilities')}",
        f"--ambient-caps={granted('AmbientCapabilities')}",
    )


@pytest.fixture(scope="module")
def running_lab():
    with ExitStack() as stack:
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("SPILLWAY_LOG_FORMAT", "json")
        lab = stack.enter_context(running(replace(settings(2, silence="20s"), agent=False)))
        turn_tls_on(lab)
        (FOLDER / "rules.nft").write_text(RULES)
        reload(lab, lambda c: c["domains"]["campus"]["cluster"].update(ruleset="rules.nft"))
        for name in (firewall.name for firewall in lab.firewalls):
            (FOLDER / f"{name}.toml").write_text(
                f'url = "https://{CONTROLLER_ADDRESS}:8653"\n'
                f'token_file = "{name}.token"\nca_file = "ca.pem"\n[cluster]\n'
                f'interface = "sync"\nrun_dir = "{FOLDER / name}"\ntake_ruleset = true\n'
                f'state_dir = "{FOLDER / name}-state"\n'
            )
            command = *as_its_unit(), *AGENT, "run", "-c", FOLDER / f"{name}.toml"
            lab.agents[name] = lab.spawn(name, *command, host=name)
        lab.wait_for_cluster()
        yield lab


def lines_of(daemon):
    return [json.loads(line) for line in daemon.output().rpartition("\n")[0].splitlines()]


def test_reloads_lose_no_packet_and_no_member(lab):
    before, joins = (
        (member_slots(lab), states(lab)),
        lab.controller.output().count("agent fw1 connected"),
    )
    rules = RULES.replace("2811", "2811, 2812")

    def add_group(config):
        config["domains"]["campus"]["sensor_groups"]["c"] = {"sensors": {"third": 8}}

    def drop_group(config):
        del config["domains"]["campus"]["sensor_groups"]["c"]

    def change_rules(_):
        (FOLDER / "rules.nft").write_text(rules)

    with ExitStack() as stack:
        connections = stack.enter_context(OpenConnections(16))
        filtered, bypassed = pairs = udp_pair(), udp_pair()
        for near, far in pairs:
            stack.enter_context(near), stack.enter_context(far)
            near.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 1 << 26)
            crosses(near, far), crosses(far, near)
        add(lab, bypass(flow_of(bypassed[0], "udp")))
        numbers = count()

        def send():
            number = str(next(numbers)).encode()
            for _, far in (filtered, bypassed):
                far.send(number)

        with repeating(send, 0.002):
            for change in (add_group, drop_group) * 3 + (change_rules,):
                reload(lab, change)
            wait_for(
                "the rules",
                lambda: {m.ruleset for m in lab.cluster().members} == {digest_of(rules)},
            )
        sent = next(numbers)
        for near, _ in pairs:
            # If a datagram is lost, this waits until the socket times out.
            assert len({near.recv(16) for _ in range(sent)}) == sent > 0
        assert len(connections.alive()) == 16
    assert (member_slots(lab), states(lab)) == before
    assert lab.controller.output().count("agent fw1 connected") == joins == 1
    assert len(lab.api(lambda api: api.shunts())) == 1


def test_with_its_units_rights_an_agent_replicates_and_takes_a_bypass_back(lab):
    status = Path(f"/proc/{lab.agents['fw1'].process.pid}/status").read_text()
    assert "CapEff:\t0000000000001000\n" in status
    near, far = tcp_pair()
    with near, far:
        crosses(near, far)
        until_replicated(lab, near)
        name = add(lab, bypass(flow_of(near)))
        # This is far more than a window, so the firewall's sequence numbers go out of date.
        stream(near, far, 16)
        lab.api(lambda api: api.revoke(name))
        run("ovs-appctl", "revalidator/wait")
        stream(near, far, 1)


def test_an_agents_token_is_rotated_without_a_restart(lab):
    agent, path = lab.agents["fw1"], FOLDER / "fw1.token"
    before, joined = member_slots(lab), agent.output().count("in step")
    path.write_text("short")
    agent.process.send_signal(signal.SIGHUP)
    agent.wait_until("it to refuse", partial(agent.has_said, "the old credentials stay"))

    path.write_text(token := new_token())
    keys = {"role": "firewall", "token_sha256": token_digest(token).hex()}
    reload(lab, lambda config: config["clients"].update(fw1=keys))
    agent.wait_until("it to rejoin", lambda: agent.output().count("in step") > joined)
    lab.wait_for_cluster()
    assert member_slots(lab) == before


def test_the_bridge_and_the_reporter_use_tls_and_all_log_json(lab):
    options = "--url", SECURE_URL, "--ca-file", "ca.pem", "--token-file"
    command = sys.executable, "-m", "spillway_bridge"
    (FOLDER / "server.log").touch()
    bridge = lab.spawn("bridge", *command, *options, "zeek.token")
    reporter = lab.spawn("reporter", *command, "dtn", "--log", "server.log", *options, "dtn.token")
    lab.controller.wait_until(
        "the bridge", partial(lab.controller.has_said, "zeek opened a stream")
    )
    # These are the controller's own words, so the reporter has reached it.
    reporter.wait_until("an answer", partial(reporter.has_said, "start Zeek and its bridge"))
    for daemon in (bridge, reporter):
        daemon.process.send_signal(signal.SIGHUP)
        daemon.wait_until("it to reload", partial(daemon.has_said, "are reloaded"))

    name = add(lab, bypass(policy="line\nbreak"))
    [audit] = [line for line in lines_of(lab.controller) if line.get("id") == name]
    assert (audit["event"], audit["actor"], audit["policy"]) == (
        "installed",
        "admin",
        "line\nbreak",
    )
    for daemon in (bridge, reporter, lab.agents["fw1"]):
        assert {"time", "level", "logger", "message"} == lines_of(daemon)[0].keys()
