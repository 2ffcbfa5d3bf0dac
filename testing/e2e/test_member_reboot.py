"""A member that starts with no rules while the controller is down."""

import os
import signal
import subprocess
from contextlib import contextmanager
from dataclasses import replace

import pytest

from spillway_lab.firewall import RULES
from spillway_lab.lab import AGENT, FOLDER, running
from spillway_lab.network import DTN, REMOTE
from spillway_lab.processes import on, run, wait_for
from spillway_lab.traffic import member_serving
from support import syn_frames
from support.clusters import settings, status_of
from support.daemons import reload
from support.hosts import Tap, fresh_port

pytestmark = pytest.mark.lab

OPEN, FORBIDDEN = 7000, 22


@pytest.fixture(scope="module")
def running_lab():
    with running(replace(settings(2, silence="20s"), agent=False)) as lab:
        (FOLDER / "rules.nft").write_text(RULES.replace("2811", f"2811, {OPEN}"))
        reload(lab, lambda c: c["domains"]["campus"]["cluster"].update(ruleset="rules.nft"))
        for firewall in lab.firewalls:
            lab.start_agent(firewall, "cluster.take_ruleset = true")
        yield lab


@contextmanager
def rebooted(lab):
    """Leave a member only the guide's settings and its disk, while the switch still uses it."""
    lab.wait_for_cluster()
    member = member_serving(lab)
    agent = lab.agents[member.name]
    wait_for("its rules", lambda: status_of(lab, member).ruleset)
    lab.controller.stop()
    os.killpg(agent.process.pid, signal.SIGKILL)
    agent.process.wait()
    run("nft", "flush ruleset", host=member.name)
    run("conntrack", "-F", host=member.name)
    try:
        assert reached(member) == [OPEN, FORBIDDEN]
        yield member
    finally:
        lab.controller.start()
        lab.wait_for_switch()
        if agent.process.poll() is not None:
            agent.start()
    lab.wait_for_cluster()
    wait_for("the controller's rules", lambda: reached(member) == [OPEN])


def reached(member):
    """Return the ports that a SYN reaches. A bridge forwards within the call that sends."""
    markers = {port: os.urandom(32) for port in (OPEN, FORBIDDEN)}
    with Tap(f"{member.stem}-wan") as outside, Tap(f"{member.stem}-lan") as inside:
        for port, marker in markers.items():
            outside.socket.send(
                syn_frames.syn_frame(REMOTE.ipv4, fresh_port(), DTN.ipv4, port, marker)
            )
        return [port for port, marker in markers.items() if inside.has(marker)]


def boot(member, config=None):
    command = [*AGENT, "boot", "-c", config or FOLDER / f"{member.name}.toml"]
    return subprocess.run(on(member.name, command), capture_output=True, text=True, timeout=60)


def test_it_boots_with_the_controllers_last_ruleset(lab):
    with rebooted(lab) as member:
        assert boot(member).returncode == 0
        assert reached(member) == [OPEN]


def test_the_agent_alone_loads_it_too_and_again_after_a_flush(lab):
    with rebooted(lab) as member:
        lab.agents[member.name].start()
        for _ in range(2):
            run("nft", "flush ruleset", host=member.name)
            wait_for("its rules", lambda: reached(member) == [OPEN])


@pytest.mark.parametrize("fault", ["no ruleset", "damaged ruleset", "bad config"])
def test_otherwise_it_boots_closed(lab, fault):
    with rebooted(lab) as member:
        saved, config = FOLDER / f"{member.name}-state/ruleset.nft", None
        if fault == "no ruleset":
            saved.unlink()
        elif fault == "damaged ruleset":
            saved.write_bytes(saved.read_bytes()[:-40])
        else:
            (config := FOLDER / "bad.toml").write_text("cluster = 1")
        assert "its bridge is closed" in boot(member, config).stderr
        assert reached(member) == []
