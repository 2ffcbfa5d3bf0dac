"""Makes slow GridFTP downloads in the lab, and waits for Zeek to log them."""

import ftplib
import re
import socket
import struct
import threading
from contextlib import contextmanager, suppress

from spillway_lab import gridftp
from spillway_lab.network import BRIDGE, DTN, REMOTE
from spillway_lab.processes import run, wait_for
from support.hosts import fresh_port, make_socket, on_host


def wait_for_row(rows, status, **columns):
    def found():
        wanted = {"status": status, **columns}.items()
        return next((row for row in rows() if wanted <= row.items()), None)

    return wait_for(f"a {status} row with {columns}", found)


class Download:
    """Fetches one file in active mode. It reads slowly, so that the transfer lasts."""

    def __init__(self, source, ipv6=False):
        node, peer = (DTN.ipv6, REMOTE.ipv6) if ipv6 else (DTN.ipv4, REMOTE.ipv4)
        self.source = source
        self.received = bytearray()
        self._hurry, self._hurry_until = threading.Event(), 0
        with on_host(REMOTE.name):
            self.control = ftplib.FTP(timeout=20)
            self.control.connect(node, gridftp.PORT)
        self.control.login()
        self.control.voidcmd("TYPE I")
        self.port = fresh_port()
        self._listener = make_socket(REMOTE, peer, self.port)
        self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
        self._listener.listen()
        (self.control.sendeprt if ipv6 else self.control.sendport)(peer, self.port)
        self.control.sendcmd(f"RETR {source}")
        self._data, _ = self._listener.accept()
        self._reader = threading.Thread(target=self._read)
        self._reader.start()

    def _read(self):
        with suppress(OSError):
            while chunk := self._data.recv(16384):
                self.received += chunk
                if len(self.received) >= self._hurry_until:
                    self._hurry.wait(0.1)

    def hurry(self):
        self._hurry.set()

    def read_until(self, size):
        """Read at full speed until this many bytes have arrived."""
        self._hurry_until = size
        wait_for(f"{size} bytes", lambda: len(self.received) >= size)

    def finish(self):
        """Read the rest, and return whether the file came whole."""
        self._hurry.set()
        self._reader.join(60)
        self._data.close()
        self.control.voidresp()
        self.control.quit()
        return self.received == self.source.read_bytes()

    def close(self):
        self._hurry.set()
        with suppress(OSError):
            # Without a reset, a server that waits for the window would keep the connection open.
            self._data.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self._data.shutdown(socket.SHUT_RDWR)
        self._reader.join()
        for each in (self._data, self._listener, self.control):
            each.close()


@contextmanager
def slow_download(source, size=20_000_000, ipv6=False):
    download = Download(gridftp.make_file(source, size), ipv6)
    try:
        yield download
    finally:
        download.close()


def entries_of(download):
    """Return the age in seconds of each switch entry for the download's port, by its cookie.

    A guard matches no flags, and is left out: it is deleted just after its bypass has appeared.
    """
    flows = run("ovs-ofctl", "-O", "OpenFlow13", "dump-flows", BRIDGE)
    found = re.findall(
        rf"cookie=(\w+), duration=([\d.]+)s.*tp_(?:src|dst)={download.port}\b.*tcp_flags", flows
    )
    return {cookie: float(age) for cookie, age in found}
