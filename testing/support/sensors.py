"""Capture interfaces with real agents on them, and a controller for a sensor-only domain."""

import itertools
import os
import socket
import subprocess
import sys
from contextlib import closing, contextmanager

from spillway_lab.cables import MTU, ip, sysctl
from spillway_lab.processes import Daemon, run, wait_for
from spillway_sensor import libbpf
from support.hosts import Tap

AGENT = sys.executable, "-m", "spillway_sensor"
_MARKER = bytes.fromhex("060000000002 020000000001 88b5")
_numbers = itertools.count()


class Capture:
    """A sensor's capture interface, with a cable on which a test sends frames."""

    def __init__(self, name):
        self.name, self._feed = name, f"{name}-feed"

    def passes(self, frame):
        """Send a frame, and return whether a packet socket such as Zeek's gets it."""
        number = next(_numbers).to_bytes(6)
        # A frame that follows on the same processor shows that this one has had its turn.
        frame, marker = b"\x02" + number[1:] + frame[6:], (_MARKER + number).ljust(60, b"\0")
        with Tap(self.name) as tap:
            self.send(frame, marker)
            wait_for("the marker", lambda: tap.has(marker))
            return tap.has(frame[:12])

    def send(self, *frames):
        processors = os.sched_getaffinity(0)
        os.sched_setaffinity(0, [min(processors)])
        try:
            with socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as feed:
                for frame in frames:
                    feed.sendto(frame, (self._feed, 0))
        finally:
            os.sched_setaffinity(0, processors)

    @property
    def programs(self):
        return libbpf.attached(socket.if_nametoindex(self.name))

    @contextmanager
    def maps(self):
        [number] = self.programs.values()
        with closing(libbpf.Program.by_id(number)) as program:
            yield program.maps


@contextmanager
def capture(name, *, native=True):
    """A veth has no native XDP if its other end has more queues."""
    sysctl(None, {"net.ipv6.conf.default.disable_ipv6": 1})
    ip(
        None,
        f"link add {name} up mtu {MTU} numrxqueues 1 type veth "
        f"peer name {name}-feed mtu {MTU} numtxqueues {1 if native else 2}",
        f"link set {name}-feed up",
    )
    if not native:
        run("ethtool", "--set-channels", f"{name}-feed", "tx", "2")
    try:
        yield Capture(name)
    finally:
        subprocess.run(["ip", "link", "delete", name], check=False, capture_output=True)


def start_agent(folder, client, *arguments, under=()):
    command = *under, *AGENT, "run", "--token-file", f"{client}.token", *arguments
    return Daemon(folder / f"{client}.log", command)


def agent_says(*arguments, status=0, under=()):
    done = subprocess.run([*under, *AGENT, *arguments], capture_output=True, text=True, timeout=60)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr
