"""The lab's firewall and its agent, as tests use them."""

import hashlib
import os
import re
import signal
import socket
import threading
from contextlib import contextmanager

from spillway_lab.network import DTN, FIREWALL, REMOTE
from spillway_lab.processes import run, wait_for
from support.hosts import connect, fresh_port, make_socket
from support.sites import flow

MIB = 1 << 20


def flow_of(client, proto="tcp"):
    (orig_h, orig_p, *_), (resp_h, resp_p, *_) = client.getsockname(), client.getpeername()
    return flow(orig_p, resp_p, orig_h, resp_h, proto)


def add(lab, request):
    name = os.urandom(4).hex()
    lab.api(lambda api: api.request(name, request))
    # The switch confirms its table; its flow cache follows a moment later.
    run("ovs-appctl", "revalidator/wait")
    return name


def tcp_pair(port=50901, family="ipv4", near=DTN):
    return connect(near, getattr(near, family), REMOTE, getattr(REMOTE, family), port)


def udp_pair(family="ipv4", near=DTN, far=REMOTE, port=0):
    a = make_socket(near, getattr(near, family), fresh_port(), socket.SOCK_DGRAM)
    b = make_socket(far, getattr(far, family), port, socket.SOCK_DGRAM)
    a.connect(b.getsockname())
    b.connect(a.getsockname())
    return a, b


def crosses(source, sink, size=32):
    marker = os.urandom(size)
    source.send(marker)
    assert sink.recv(65536) == marker
    return marker[:32]


def stream(source, sink, mebibytes):
    """Like `pour`, for more than fits in memory."""
    block, sent, received = os.urandom(MIB), hashlib.sha1(), hashlib.sha1()

    def send():
        for _ in range(mebibytes):
            source.sendall(block)
            sent.update(block)

    sender, left = threading.Thread(target=send), mebibytes * MIB
    sender.start()
    while left and (chunk := sink.recv(min(left, MIB))):
        received.update(chunk)
        left -= len(chunk)
    sender.join()
    assert received.digest() == sent.digest()


def entry_of(end, host=FIREWALL):
    """What `conntrack` says of a socket's connection: its words, or None."""
    ports = [f"sport={end.getsockname()[1]} dport={end.getpeername()[1]} "]
    family = "ipv6" if end.family == socket.AF_INET6 else "ipv4"
    lines = run("conntrack", "-L", "-f", family, host=host).splitlines()
    return next((line.split() for line in lines if ports[0] in line), None)


def timeout_of(end, host=FIREWALL):
    return int(entry[2]) if (entry := entry_of(end, host)) else 0


def mark_of(end):
    return int(re.search(r"mark=(\d+)", " ".join(entry_of(end)))[1])


def restart(daemon):
    daemon.start()
    daemon.wait_until("it to join", lambda: "in step" in daemon.output())


@contextmanager
def agent_stopped(lab, stopped=True):
    if not stopped:
        yield
        return
    lab.agent.stop()
    try:
        wait_for(
            "its loss", lambda: not all(lab.api(lambda a: a.status()).domains[0].agents.values())
        )
        yield
    finally:
        restart(lab.agent)


@contextmanager
def frozen(daemon):
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        daemon.process.send_signal(signal.SIGCONT)


@contextmanager
def controller_stopped(lab):
    lab.controller.stop()
    try:
        yield
    finally:
        joined = lab.agent.output().count("in step")
        lab.controller.start()
        lab.wait_for_switch()
        wait_for("the agent", lambda: lab.agent.output().count("in step") > joined)


@contextmanager
def sysctls(host=FIREWALL, **settings):
    """Those of net.netfilter, less their `nf_conntrack_`."""
    names = {f"net.netfilter.nf_conntrack_{key}": value for key, value in settings.items()}
    before = run("sysctl", *names, host=host).replace(" = ", "=").split()
    run("sysctl", *(f"{name}={value}" for name, value in names.items()), host=host)
    try:
        yield
    finally:
        run("sysctl", *before, host=host)
