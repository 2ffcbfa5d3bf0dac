"""An OpenFlow relay in front of Open vSwitch, which can stall, refuse or imitate a basic switch."""

import math
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress

CONTROLLER_PORT = 6653
# A limited switch is as slow as a hardware table that takes 2,000 entries a second.
INSTALL_SECONDS = 0.0005

_HEADER = struct.Struct("!BBHI")
_ERROR, _EXPERIMENTER, _FLOW_MOD, _GROUP_MOD, _MULTIPART = 1, 4, 14, 15, 18
_FLOW_REQUEST, _GROUP_REQUESTS = b"\0\1", (b"\0\6", b"\0\7", b"\0\x08")
_COMMAND_OFFSET, _DELETES = 25, (3, 4)
_MATCH_OFFSET, _BASIC_CLASS = 48, 0x8000
# These are the types and codes of OpenFlow errors.
_BAD_TYPE, _BAD_MULTIPART, _BAD_EXPERIMENTER, _BAD_FIELD = (1, 1), (1, 2), (1, 3), (4, 6)
_NOT_PERMITTED = 5, 4


class Relay:
    def __init__(self, ports: Sequence[int], controller: str = "127.0.0.1") -> None:
        self._controller = controller
        # These see each message as it passes, with the switch's socket, which names the session.
        self.on_request: Callable[[object, bytes], None] = lambda *_: None
        self.on_reply: Callable[[object, bytes], None] = lambda *_: None
        # While this is clear, nothing passes either way. What was sent meanwhile arrives later,
        # even if its sender has gone.
        self.flowing = threading.Event()
        self.flowing.set()
        self.limited = False
        self.refuses_deletes = False
        self.refused_deletes = 0
        # While this is set, the relay closes every new connection from the switch.
        self.refusing = False
        # This is the start of the latest session in which the controller has asked for the table.
        self.served_since = -math.inf
        self._servers = [socket.create_server(("127.0.0.1", port)) for port in ports]
        self._sockets: set[socket.socket] = set()
        for server in self._servers:
            threading.Thread(target=self._accept, args=[server], daemon=True).start()

    @property
    def in_session(self) -> bool:
        return bool(self._sockets)

    def cut(self) -> None:
        """Drop the session, and every message that is in transit."""
        for each in self._sockets.copy():
            _hang_up(each)

    def close(self) -> None:
        self.flowing.set()
        self.cut()
        for server in self._servers:
            _hang_up(server)
            server.close()

    def _accept(self, server: socket.socket) -> None:
        with suppress(OSError):
            while True:
                switch, _ = server.accept()
                threading.Thread(target=self._serve, args=[switch], daemon=True).start()

    def _serve(self, switch: socket.socket) -> None:
        with closing(switch), socket.socket() as controller, suppress(OSError):
            ends, writing = {switch, controller}, threading.Lock()
            self._sockets |= ends
            try:
                self.flowing.wait()
                if self.refusing:
                    return
                controller.connect((self._controller, CONTROLLER_PORT))
                for end in ends:
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                arguments = switch, controller, writing
                up = threading.Thread(target=self._to_controller, args=arguments, daemon=True)
                up.start()
                with suppress(OSError):
                    self._to_switch(*arguments)
                    # The switch reads all that it was sent before it finds the connection closed.
                    switch.shutdown(socket.SHUT_WR)
                up.join()
            finally:
                self._sockets -= ends

    def _to_controller(
        self, switch: socket.socket, controller: socket.socket, writing: threading.Lock
    ) -> None:
        for messages in _receive(switch):
            for message in messages:
                self.on_reply(switch, message)
            self.flowing.wait()
            with writing, suppress(OSError):
                controller.sendall(b"".join(messages))
        _hang_up(controller)

    def _to_switch(
        self, switch: socket.socket, controller: socket.socket, writing: threading.Lock
    ) -> None:
        began = time.monotonic()
        for messages in _receive(controller):
            self.flowing.wait()
            passed = []
            for message in messages:
                version, kind, _, xid = _HEADER.unpack_from(message)
                if kind == _MULTIPART and message[8:10] == _FLOW_REQUEST:
                    self.served_since = began
                if error := self._refusal(kind, message):
                    body = struct.pack("!HH", *error) + message[:64]
                    with writing, suppress(OSError):
                        controller.sendall(_HEADER.pack(version, _ERROR, 8 + len(body), xid) + body)
                else:
                    passed.append(message)
                    self.on_request(switch, message)
            if self.limited:
                time.sleep(INSTALL_SECONDS * sum(message[1] == _FLOW_MOD for message in passed))
            switch.sendall(b"".join(passed))

    def _refusal(self, kind: int, message: bytes) -> tuple[int, int] | None:
        if self.refuses_deletes and kind == _FLOW_MOD and message[_COMMAND_OFFSET] in _DELETES:
            self.refused_deletes += 1
            return _NOT_PERMITTED
        return _refusal_if_limited(kind, message) if self.limited else None


def _refusal_if_limited(kind: int, message: bytes) -> tuple[int, int] | None:
    """Return the error of a switch without groups or extensions, if it would refuse a message.

    OpenFlow 1.3 has bundles and TCP flags only as extensions.
    """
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


def _receive(end: socket.socket) -> Iterator[list[bytes]]:
    """Yield the complete messages of each read, until the peer closes."""
    data = b""
    with suppress(OSError):
        while more := end.recv(1 << 18):
            data, start, messages = data + more, 0, []
            while len(data) - start >= _HEADER.size:
                size = max(_HEADER.size, _HEADER.unpack_from(data, start)[2])
                if start + size > len(data):
                    break
                messages.append(data[start : start + size])
                start += size
            data = data[start:]
            yield messages


def _hang_up(end: socket.socket) -> None:
    with suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
