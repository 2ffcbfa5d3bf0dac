"""What crosses the guide's firewall, and what `spillway-firewall check` says of it."""

import json
import os
import struct
import subprocess
from contextlib import contextmanager

import pytest

from spillway_lab.firewall import FILES, RULES
from spillway_lab.lab import AGENT, Settings, running
from spillway_lab.network import CAMPUS, DTN, FIREWALL, REMOTE
from spillway_lab.processes import on, run, wait_for
from support import syn_frames
from support.hosts import Tap, fresh_port

pytestmark = pytest.mark.lab

OPEN, FORBIDDEN = 5201, 22


@pytest.fixture(scope="module")
def running_lab():
    with running(Settings(zeek=False, rtt_ms=0, firewall_mbps=None)) as lab:
        yield lab


def tagged(*tags):
    return lambda packet, ether_type: syn_frames.frame(packet, ether_type, tags)


def pppoe(packet, ether_type):
    protocol = 0x21 if ether_type == syn_frames.IPV4 else 0x57
    return syn_frames.frame(
        struct.pack("!HHHH", 0x1100, 1, len(packet) + 2, protocol) + packet, syn_frames.PPPOE
    )


def mpls(packet, _):
    return syn_frames.frame(struct.pack("!I", 0x140) + packet, syn_frames.MPLS)


def llc(header, payload):
    return syn_frames.frame(header + payload, len(header + payload))


def snap(packet, ether_type):
    return llc(bytes.fromhex("aaaa03000000") + struct.pack("!H", ether_type), packet)


JUDGED = {
    "plain": tagged(),
    "802.1Q": tagged(syn_frames.DOT1Q),
    "802.1ad": tagged(syn_frames.DOT1AD),
}
DROPPED = {
    "802.1Q in 802.1Q": tagged(syn_frames.DOT1Q, syn_frames.DOT1Q),
    "802.1Q in 802.1ad": tagged(syn_frames.DOT1AD, syn_frames.DOT1Q),
    "802.1ad in 802.1Q": tagged(syn_frames.DOT1Q, syn_frames.DOT1AD),
    "PPPoE": pppoe,
    "MPLS": mpls,
    "SNAP": snap,
}


def gets_through(make_frame):
    """Return whether a frame crosses the firewall. An allowed frame follows it as a marker."""
    marker, last = os.urandom(32), os.urandom(32)
    with Tap("fw-wan") as outside, Tap("fw-lan") as inside:
        # On one processor, the frames stay in order.
        processors = os.sched_getaffinity(0)
        os.sched_setaffinity(0, {min(processors)})
        try:
            outside.socket.send(make_frame(marker))
            outside.socket.send(
                syn_frames.syn_frame(REMOTE.ipv4, fresh_port(), DTN.ipv4, OPEN, last)
            )
        finally:
            os.sched_setaffinity(0, processors)
        wait_for("the last frame", lambda: inside.has(last))
        return inside.has(marker)


def reaches(port, wrap, family="ipv4", source=REMOTE):
    ends = getattr(source, family), fresh_port(), getattr(DTN, family), port
    return gets_through(lambda marker: wrap(*syn_frames.syn(*ends, marker)))


@pytest.mark.parametrize("family", ["ipv4", "ipv6"])
def test_ip_is_judged_or_dropped_however_it_is_wrapped(lab, family):
    kinds = JUDGED | DROPPED
    assert [kind for kind in kinds if reaches(FORBIDDEN, kinds[kind], family)] == []
    assert [kind for kind in kinds if reaches(OPEN, kinds[kind], family)] == list(JUDGED)
    assert [kind for kind in kinds if reaches(FORBIDDEN, kinds[kind], family, CAMPUS)] == []


def test_the_links_own_protocols_get_through(lab):
    for ether_type in (0x8809, 0x88CC):
        assert gets_through(lambda marker, kind=ether_type: syn_frames.frame(marker, kind))
    for header in ("424203", "aaaa0300000c010b"):
        assert gets_through(lambda marker, start=header: llc(bytes.fromhex(start), marker))


def faults():
    done = subprocess.run(on(FIREWALL, [*AGENT, "check", "--json"]), capture_output=True)
    errors = json.loads(done.stdout)["errors"]
    assert done.returncode == bool(errors)
    return errors


@contextmanager
def changed(lab, *command):
    mended = lab.agent.output().count("is filtered again")
    run(*command, host=FIREWALL)
    try:
        yield
    finally:
        run("sysctl", "-p", FILES / "sysctl.conf", host=FIREWALL)
        run("nft", "-f", "-", host=FIREWALL, stdin=f"flush ruleset\n{RULES}")
    wait_for("the agent", lambda: lab.agent.output().count("is filtered again") > mended)


def test_check_passes_the_guides_firewall(lab):
    assert faults() == []


ONLY_IPV4 = """delete table inet firewall
table ip old { chain c { type filter hook forward priority 0; tcp dport 22 drop; }; }
table inet empty { chain c { type filter hook forward priority 0; }; }"""


@pytest.mark.parametrize(
    ("command", "names", "kind", "family"),
    [
        ("sysctl net.bridge.bridge-nf-filter-vlan-tagged=0", ["VLAN-tagged"], "802.1Q", "ipv4"),
        ("sysctl net.bridge.bridge-nf-call-ip6tables=0", ["bridged IPv6"], "plain", "ipv6"),
        (f"nft {ONLY_IPV4}", ["IPv6 crosses"], "plain", "ipv6"),
        ("nft delete table bridge frames", ["double-tagged", "PPPoE", "MPLS"], "PPPoE", "ipv4"),
        (
            "nft add rule bridge frames forward vlan type vlan accept",
            ["double-tagged"],
            "802.1Q in 802.1Q",
            "ipv4",
        ),
        (
            "nft add rule bridge frames forward ether type 0x8864 accept",
            ["PPPoE"],
            "PPPoE",
            "ipv6",
        ),
    ],
    ids=["tags", "ip6tables", "no IPv6 rules", "no frames table", "two tags", "PPPoE"],
)
def test_check_and_the_running_agent_name_each_open_hole(lab, command, names, kind, family):
    said = len(lab.agent.output())
    with changed(lab, *command.split(maxsplit=1)):
        assert reaches(FORBIDDEN, (JUDGED | DROPPED)[kind], family)
        found = faults()
        assert [fault[: len(name)] for fault, name in zip(found, names, strict=True)] == names
        wait_for("the agent", lambda: all(fault in lab.agent.output()[said:] for fault in found))
