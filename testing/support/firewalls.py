"""Makes connections through the lab's firewall, reads its state, and stops its agent."""

import os
import re
import select
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager

from spillway_lab.network import DTN, FIREWALL, REMOTE
from spillway_lab.processes import run, wait_for
from support.hosts import connect, fresh_port, make_socket, send_checked
from support.sites import flow

MIB = 1 << 20
# This many MiB are more than any TCP window.
FAR = 40


def flow_of(client, proto="tcp"):
    (orig_h, orig_p, *_), (resp_h, resp_p, *_) = client.getsockname(), client.getpeername()
    return flow(orig_p, resp_p, orig_h, resp_h, proto)


def add(lab, request):
    name = os.urandom(4).hex()
    lab.api(lambda api: api.request(name, request))
    # The switch has confirmed its table, but its flow cache follows a moment later.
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
    """Send data over a connection and check it as it arrives, however much there is."""
    block, received = os.urandom(MIB), bytearray(MIB)

    def send():
        for _ in range(mebibytes):
            source.sendall(block)

    sender = threading.Thread(target=send)
    sender.start()
    for _ in range(mebibytes):
        free = memoryview(received)
        while free:
            count = sink.recv_into(free)
            assert count, "the connection has closed"
            free = free[count:]
        assert received == block
    sender.join()


def entry_of(end, host=FIREWALL):
    """Return the words of `conntrack`'s line for a socket's connection, or None."""
    ports = [f"sport={end.getsockname()[1]} dport={end.getpeername()[1]} "]
    family = "ipv6" if end.family == socket.AF_INET6 else "ipv4"
    lines = run("conntrack", "-L", "-f", family, host=host).splitlines()
    return next((line.split() for line in lines if ports[0] in line), None)


def timeout_of(end, host=FIREWALL):
    return int(entry[2]) if (entry := entry_of(end, host)) else 0


def mark_of(end):
    return int(re.search(r"mark=(\d+)", " ".join(entry_of(end)))[1])


@contextmanager
def sysctls(host=FIREWALL, **settings):
    """Change some net.netfilter.nf_conntrack_* settings for the length of a block."""
    names = {f"net.netfilter.nf_conntrack_{key}": value for key, value in settings.items()}
    before = run("sysctl", *names, host=host).replace(" = ", "=").split()
    run("sysctl", *(f"{name}={value}" for name, value in names.items()), host=host)
    try:
        yield
    finally:
        run("sysctl", *before, host=host)


def survives(lab, first, second):
    """Return True if data crosses the firewall both ways, and False if it drops it as invalid."""
    run("ovs-appctl", "revalidator/wait")
    ports = f"{{ {first.getsockname()[1]}, {second.getsockname()[1]} }}"
    ours = f"ct state invalid tcp sport {ports} tcp dport {ports} counter"
    chain = f"chain c {{ type filter hook forward priority -1; {ours}; }};"
    table = f"add table inet t; delete table inet t; table inet t {{ {chain} }}"
    run("nft", table, host=FIREWALL)
    seen = lab.network.firewall_bytes()

    def exchange():
        send_checked(first, second, MIB)
        send_checked(second, first, MIB)

    def dropped():
        return "packets 0" not in run("nft", "list table inet t", host=FIREWALL)

    with ThreadPoolExecutor() as pool:
        exchanged = pool.submit(exchange)
        wait_for("the data's fate", lambda: exchanged.done() or dropped())
        # A drop need not be a stall, so TCP gets the time for a few retransmissions.
        if wait([exchanged], timeout=3).not_done:
            first.shutdown(socket.SHUT_RDWR)
            second.shutdown(socket.SHUT_RDWR)
            wait([exchanged])
            abort(first, second)
            return False
    exchanged.result()
    assert lab.network.firewall_bytes() - seen > 2 * MIB
    return True


def abort(*ends):
    for end in ends:
        end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        end.close()


def stream_past_firewall(lab, source, sink, mebibytes=FAR):
    """Send data through a bypass, so that the firewall's sequence numbers fall behind."""
    before = lab.network.firewall_bytes()
    stream(source, sink, mebibytes)
    assert lab.network.firewall_bytes() - before < MIB


def inbound_pair(client_port, port, family="ipv4"):
    """Return both ends of a connection that the remote host opens from a given port."""
    with make_socket(DTN, getattr(DTN, family), port) as listener:
        listener.listen()
        client = make_socket(REMOTE, getattr(REMOTE, family), client_port)
        client.connect(listener.getsockname())
        server, _ = listener.accept()
    server.settimeout(client.gettimeout())
    return client, server


@contextmanager
def banned(host):
    """Make the firewall refuse new connections from the remote host, as a site's rule would."""
    sources = f"ip saddr {REMOTE.ipv4}", f"ip6 saddr {REMOTE.ipv6}"
    rules = "".join(f"ct state new meta l4proto tcp {s} counter drop; " for s in sources)
    chain = f"chain c {{ type filter hook forward priority filter; {rules}}};"
    run("nft", f"table inet ban {{ {chain} }}", host=host)
    try:
        yield
    finally:
        run("nft", "delete table inet ban", host=host)


def refusals(host):
    """Count the packets that the ban has dropped."""
    return sum(map(int, re.findall(r"packets (\d+)", run("nft", "list table inet ban", host=host))))


def is_admitted(host, client_port, port, family="ipv4"):
    """Return True if the banned host's connection opens, and False if the ban refuses it."""
    with (
        make_socket(DTN, getattr(DTN, family), port) as listener,
        make_socket(REMOTE, getattr(REMOTE, family), client_port) as client,
    ):
        listener.listen()
        client.setblocking(False)
        client.connect_ex(listener.getsockname())

        def opened():
            return bool(select.select([listener], [], [], 0)[0])

        # After a refusal, the client tries again.
        wait_for("the firewall's verdict", lambda: opened() or refusals(host) > 1)
        return opened()
