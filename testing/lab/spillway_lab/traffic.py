"""Test traffic that shows what a change of firewalls does to live connections."""

import hashlib
import os
import resource
import select
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from ipaddress import ip_address, ip_network
from itertools import cycle, islice, pairwise

from spillway_lab.cables import ip
from spillway_lab.firewall import Firewall
from spillway_lab.lab import Lab
from spillway_lab.network import DTN, REMOTE
from spillway_lab.sockets import connect, make_socket

# The transfer node has one of these addresses in each slot of its prefix.
ADDRESSES = [f"192.0.2.{host}" for host in range(2, 128, 8)]
DATAGRAM_INTERVAL = 0.001
BULK_MBPS = 100

_PORT = 50950
_LAST_DATAGRAM_WAIT = 0.5
# The kernel might choose one of the firewall's open ports, on which a flow needs no state.
_udp_ports = cycle(range(20_000, 30_000))
_SO_TIMESTAMP, _SO_RCVBUFFORCE = 29, 33
_BULK_BLOCK = 64 * 1024


def member_serving(lab: Lab, address: str = DTN.ipv4) -> Firewall:
    for member, firewall in zip(lab.cluster().members, lab.firewalls, strict=False):
        if any(ip_address(address) in ip_network(slot) for slot in member.slots):
            return firewall
    raise LookupError(f"no member serves {address}")


def spread_addresses() -> None:
    """Give the transfer node all of `ADDRESSES`, and allow this process many sockets."""
    ip(
        DTN.name,
        *(f"address replace {address}/24 dev eth0" for address in ADDRESSES if address != DTN.ipv4),
    )
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


class OpenConnections:
    """Idle TCP connections, from local addresses that are spread over all the members."""

    def __init__(self, count: int, addresses: Sequence[str] = ADDRESSES) -> None:
        spread_addresses()
        self.pairs: list[tuple[socket.socket, socket.socket]] = []
        with make_socket(REMOTE, REMOTE.ipv4, _PORT) as listener:
            listener.listen()
            for address in islice(cycle(addresses), count):
                client = make_socket(DTN, address)
                client.connect(listener.getsockname())
                self.pairs.append((client, listener.accept()[0]))

    def __enter__(self) -> "OpenConnections":
        return self

    def __exit__(self, *_: object) -> None:
        for pair in self.pairs:
            for end in pair:
                end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                end.close()

    def alive(self, timeout: float = 20.0) -> list[socket.socket]:
        """Return the clients that can still answer their servers.

        The server sends first, because no firewall rule would admit its packet as a new connection.
        """
        ends = {end.fileno(): end for pair in self.pairs for end in pair}
        clients = {server.fileno(): client for client, server in self.pairs}
        found, deadline = list[socket.socket](), time.monotonic() + timeout
        with select.epoll() as poll:
            for client, server in self.pairs:
                poll.register(client, select.EPOLLIN)
                poll.register(server, select.EPOLLIN)
                server.send(b"?")
                # The switch's ports have short queues.
                time.sleep(0.0002)
            while len(found) < len(self.pairs) and (left := deadline - time.monotonic()) > 0:
                for number, _ in poll.poll(left):
                    poll.unregister(number)
                    with suppress(ConnectionError):
                        if ends[number].recv(1) == b"?":
                            ends[number].send(b"!")
                        elif number in clients:
                            found.append(clients[number])
        return found


class UdpStream:
    """One inbound datagram each millisecond, on a flow that the inside host has opened."""

    gap_ms = 0.0
    sent = 0
    # These are the datagrams' arrival times, by the wall clock.
    arrivals: Sequence[float] = ()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Send while the block runs, and then set `gap_ms` to the longest gap between arrivals."""
        with ExitStack() as stack:
            near, far = (
                stack.enter_context(make_socket(h, h.ipv4, next(_udp_ports), socket.SOCK_DGRAM))
                for h in (DTN, REMOTE)
            )
            near.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMP, 1)
            near.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 1 << 26)
            near.sendto(b"open", far.getsockname())
            far.connect(far.recvfrom(10)[1])

            def send() -> None:
                far.send(b"probe")
                self.sent += 1

            self.sent = 0
            with repeating(send, DATAGRAM_INTERVAL):
                yield
                ended = time.time()
            near.settimeout(_LAST_DATAGRAM_WAIT)
            times = list[float]()
            with suppress(TimeoutError):
                while len(times) < self.sent:
                    seconds, microseconds = struct.unpack("ll", near.recvmsg(10, 64)[1][0][2])
                    times.append(seconds + microseconds / 1e6)
        self.arrivals = times
        moments = [*(at for at in times if at < ended), ended]
        self.gap_ms = 1000 * max(later - earlier for earlier, later in pairwise(moments))


class BulkTransfer:
    """One transfer at a steady rate. At full speed it would starve the software switch of CPU."""

    whole = False

    @contextmanager
    def running(self) -> Iterator[None]:
        """Send while the block runs, and then set `whole` to whether every byte arrived."""
        block, sent, received = os.urandom(_BULK_BLOCK), hashlib.sha256(), hashlib.sha256()
        source, sink = connect(DTN, DTN.ipv4, REMOTE, REMOTE.ipv4, _PORT + 1)

        def send() -> None:
            sent.update(block)
            source.sendall(block)

        def receive() -> None:
            with suppress(OSError):
                while chunk := sink.recv(1 << 20):
                    received.update(chunk)

        with source, sink:
            for end in (source, sink):
                end.settimeout(8)
            reader = threading.Thread(target=receive)
            reader.start()
            with repeating(send, _BULK_BLOCK * 8 / BULK_MBPS / 1e6):
                yield
            source.shutdown(socket.SHUT_WR)
            reader.join()
        self.whole = sent.digest() == received.digest()


@contextmanager
def repeating(act: Callable[[], object], interval: float) -> Iterator[None]:
    """Call `act` at this interval, in a thread, while the block runs."""
    stop = threading.Event()

    def repeat() -> None:
        due = time.monotonic()
        with suppress(OSError):
            while not stop.is_set():
                act()
                due = max(due + interval, time.monotonic())
                time.sleep(max(0.0, due - time.monotonic()))

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
