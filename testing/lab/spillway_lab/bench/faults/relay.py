"""An OpenFlow relay in front of Open vSwitch, which can make it stall or seem a poorer switch."""

import socket
import struct
import threading
import time
from contextlib import closing, suppress

CONTROLLER_PORT, RELAY_PORT = 6653, 6654
# As slow as a hardware table that takes 200 entries a second.
INSTALL_SECONDS = 0.005

_HEADER = struct.Struct("!BBHI")
_ERROR, _EXPERIMENTER, _FLOW_MOD, _GROUP_MOD, _MULTIPART = 1, 4, 14, 15, 18
_GROUP_REQUESTS = (b"\0\6", b"\0\7", b"\0\x08")
_MATCH_OFFSET, _BASIC_CLASS = 48, 0x8000
# Types and codes of errors.
_BAD_TYPE, _BAD_MULTIPART, _BAD_EXPERIMENTER, _BAD_FIELD = (1, 1), (1, 2), (1, 3), (4, 6)


class Relay:
    def __init__(self) -> None:
        # While this is clear, nothing passes either way. What was sent meanwhile arrives later,
        # even if its sender has gone.
        self.flowing = threading.Event()
        self.flowing.set()
        self.poor = False
        self._server = socket.create_server(("127.0.0.1", RELAY_PORT))
        self._sockets: set[socket.socket] = set()
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        self.flowing.set()
        for each in (self._server, *self._sockets.copy()):
            _hang_up(each)
        self._server.close()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                switch, _ = self._server.accept()
                threading.Thread(target=self._serve, args=[switch], daemon=True).start()

    def _serve(self, switch: socket.socket) -> None:
        self.flowing.wait()
        with (
            closing(switch),
            suppress(OSError),
            socket.create_connection(("127.0.0.1", CONTROLLER_PORT)) as controller,
        ):
            ends, writing = {switch, controller}, threading.Lock()
            for end in ends:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._sockets |= ends
            up = threading.Thread(target=self._up, args=[switch, controller, writing], daemon=True)
            up.start()
            with suppress(OSError):
                self._down(controller, switch, writing)
                # The switch reads all that it was sent before it finds the connection closed.
                switch.shutdown(socket.SHUT_WR)
            up.join()
            self._sockets -= ends

    def _up(
        self, switch: socket.socket, controller: socket.socket, writing: threading.Lock
    ) -> None:
        while message := _receive(switch):
            self.flowing.wait()
            with writing, suppress(OSError):
                controller.sendall(message)
        _hang_up(controller)

    def _down(
        self, controller: socket.socket, switch: socket.socket, writing: threading.Lock
    ) -> None:
        while message := _receive(controller):
            self.flowing.wait()
            version, kind, _, xid = _HEADER.unpack_from(message)
            if self.poor and (error := _refusal(kind, message)):
                body = struct.pack("!HH", *error) + message[:64]
                with writing, suppress(OSError):
                    controller.sendall(_HEADER.pack(version, _ERROR, 8 + len(body), xid) + body)
                continue
            if self.poor and kind == _FLOW_MOD:
                time.sleep(INSTALL_SECONDS)
            switch.sendall(message)


def _refusal(kind: int, message: bytes) -> tuple[int, int] | None:
    """OpenFlow 1.3 has bundles and TCP flags only as experimenters' extensions."""
    if kind == _EXPERIMENTER:
        return _BAD_EXPERIMENTER
    if kind == _GROUP_MOD:
        return _BAD_TYPE
    if kind == _MULTIPART and message[8:10] in _GROUP_REQUESTS:
        return _BAD_MULTIPART
    if kind == _FLOW_MOD:
        (length,) = struct.unpack_from("!2xH", message, _MATCH_OFFSET)
        offset = _MATCH_OFFSET + 4
        while offset < _MATCH_OFFSET + length:
            field_class, size = struct.unpack_from("!HxB", message, offset)
            if field_class != _BASIC_CLASS:
                return _BAD_FIELD
            offset += 4 + size
    return None


def _receive(end: socket.socket) -> bytes | None:
    """One whole message, or None once the peer has gone."""
    with suppress(OSError):
        header = end.recv(_HEADER.size, socket.MSG_WAITALL)
        if len(header) == _HEADER.size:
            size = _HEADER.unpack(header)[2] - _HEADER.size
            body = end.recv(size, socket.MSG_WAITALL) if size > 0 else b""
            return header + body if len(body) == size else None
    return None


def _hang_up(end: socket.socket) -> None:
    with suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
