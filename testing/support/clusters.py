"""Sets up the lab's firewall cluster, reads its state, and waits for it to change."""

from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise

from spillway_lab.lab import Settings
from spillway_lab.processes import run, wait_for
from support.firewalls import crosses, entry_of, timeout_of

# The number of connections of the `connections` fixture, and their server's port.
COUNT, PORT = 96, 50950


def settings(members=3, **cluster):
    # Heartbeats have time to spare, so that a busy machine fails no member by accident.
    cluster = {"hold_down": "0.5s", "silence": "3s"} | cluster
    return Settings(zeek=False, members=members, cluster=cluster, rtt_ms=0, firewall_mbps=None)


def states(lab):
    return {member.name: member.state for member in lab.cluster().members}


def member_slots(lab):
    return {member.name: member.slots for member in lab.cluster().members if member.slots}


def status_of(lab, firewall):
    return next(member for member in lab.cluster().members if member.name == firewall.name)


def in_state(lab, state):
    return [firewall for firewall in lab.firewalls if states(lab).get(firewall.name) == state]


def until_state(lab, firewall, state):
    wait_for(f"{firewall.name} to be {state}", lambda: states(lab)[firewall.name] == state)


def until_inactive(lab, firewall):
    wait_for(f"{firewall.name} to leave", lambda: firewall.name not in member_slots(lab))
    run("ovs-appctl", "revalidator/wait")


def restart_controller(lab, **changes):
    """Restart the controller with these changes to the lab's settings."""
    lab.controller.stop()
    lab.write_config(replace(lab.settings, **changes))
    lab.controller.start()
    lab.wait_for_switch()


@contextmanager
def reconfigured(lab, **cluster):
    restart_controller(lab, cluster=lab.settings.cluster | cluster)
    try:
        yield
    finally:
        restart_controller(lab)


def replicas(firewall, port):
    """Return how many established connections to a port the firewall has in its table."""
    return run("conntrack", "-L", host=firewall.name).count(f" dport={port} src=198.51")


def all_alive(connections):
    return len(connections.alive()) == COUNT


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
