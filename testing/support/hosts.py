"""Sockets on the lab's hosts, held by the test itself."""

import ctypes
import os
import socket
import struct
import threading
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

_CLONE_NEWNET = 0x40000000
_ETH_P_ALL, _SOL_PACKET, _PACKET_AUXDATA = 3, 263, 8
_libc = ctypes.CDLL(None, use_errno=True)


@contextmanager
def on_host(name):
    """Sockets made within belong to this host for good."""

    def enter(namespace):
        assert _libc.setns(namespace.fileno(), _CLONE_NEWNET) == 0, os.strerror(ctypes.get_errno())

    with Path("/proc/thread-self/ns/net").open() as home, Path(f"/run/netns/{name}").open() as away:
        enter(away)
        try:
            yield
        finally:
            enter(home)


def make_socket(host, address, port=0, kind=socket.SOCK_STREAM):
    with on_host(host.name):
        made = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, kind)
    made.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    made.settimeout(20)
    made.bind((address, port))
    return made


def connect(client_host, client_address, server_host, server_address, port):
    """Both ends of a new TCP connection."""
    with make_socket(server_host, server_address, port) as listener:
        listener.listen()
        client = make_socket(client_host, client_address)
        client.connect((server_address, port))
        server, _ = listener.accept()
    server.settimeout(20)
    return client, server


def pour(source, sink, size):
    """Send this many bytes over a connection, and see them all arrive."""
    data = os.urandom(size)
    sender = threading.Thread(target=source.sendall, args=(data,))
    sender.start()
    received = bytearray()
    while len(received) < size and (chunk := sink.recv(1 << 20)):
        received += chunk
    sender.join()
    assert received == data


class Tap:
    """Raw frames on an interface of a host, or of the switch's side."""

    def __init__(self, interface, host=None):
        with on_host(host.name) if host else nullcontext():
            self.socket = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(_ETH_P_ALL))
        self.socket.bind((interface, 0))
        self.socket.setsockopt(_SOL_PACKET, _PACKET_AUXDATA, 1)
        self._frames = []
        # The kernel takes a frame's tag off, and reports it on the side.
        self.vlans = set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def has(self, marker):
        with suppress(BlockingIOError):
            while True:
                frame, [(_, _, aux)], _, _ = self.socket.recvmsg(65536, 64, socket.MSG_DONTWAIT)
                self._frames.append(frame)
                if marker in frame:
                    self.vlans.add(struct.unpack_from("H", aux, 16)[0])
        return any(marker in frame for frame in self._frames)
