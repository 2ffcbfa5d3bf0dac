"""Open sockets on the lab's hosts from the process that runs the lab."""

import ctypes
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from spillway_lab.network import Host

_CLONE_NEWNET = 0x40000000
_TIMEOUT = 20
_libc = ctypes.CDLL(None, use_errno=True)


@contextmanager
def on_host(name: str) -> Iterator[None]:
    """Enter a host's network namespace. A socket that is made in the block stays on that host."""

    def enter(namespace: IO[str]) -> None:
        if _libc.setns(namespace.fileno(), _CLONE_NEWNET) != 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    with Path("/proc/thread-self/ns/net").open() as home, Path(f"/run/netns/{name}").open() as away:
        enter(away)
        try:
            yield
        finally:
            enter(home)


def make_socket(
    host: Host, address: str, port: int = 0, kind: int = socket.SOCK_STREAM
) -> socket.socket:
    with on_host(host.name):
        made = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, kind)
    made.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    made.settimeout(_TIMEOUT)
    made.bind((address, port))
    return made


def connect(
    client_host: Host, client_address: str, server_host: Host, server_address: str, port: int
) -> tuple[socket.socket, socket.socket]:
    """Open a TCP connection, and return its client's and its server's socket."""
    with make_socket(server_host, server_address, port) as listener:
        listener.listen()
        client = make_socket(client_host, client_address)
        client.connect((server_address, port))
        server, _ = listener.accept()
    server.settimeout(_TIMEOUT)
    return client, server
