"""A simulated switch, which keeps a flow table and computes its counters from given rates."""

import asyncio
import struct
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from time import process_time

from os_ken.ofproto import ofproto_v1_3 as ofp

from spillway.backends.openflow.codec import Framer, unpack
from spillway.backends.openflow.connection import Connection
from spillway.backends.openflow.entries import COOKIE_MARK_MASK

# This reads a flow-mod's cookie, command and priority. Its match and instructions follow.
_FLOW_MOD = struct.Struct("!Q8xxB4xH16x")
# This writes an entry's length, age, priority, cookie and bytes, before its match and instructions.
_FLOW_STATS = struct.Struct("!H2xI4xH10xQ8xQ")
_ROWS_PER_PART = 400
_UNKNOWN_REQUEST = struct.pack("!HH", ofp.OFPET_BAD_REQUEST, ofp.OFPBRC_BAD_TYPE)


@dataclass
class _Row:
    priority: int
    rest: bytes
    age: int = 0
    octets: int = 0


class SimulatedSwitch(asyncio.Transport):
    """Speaks OpenFlow 1.3 to a real connection. It answers a reading only in `be_read`."""

    def __init__(self, connection: Connection, ports: Iterable[int]) -> None:
        super().__init__({"peername": ("127.0.0.1", 0)})
        # These count the switch's own processor time, and the entries added or deleted.
        self.seconds = 0.0
        self.changes = 0
        self._connection = connection
        self._ports = b"".join(struct.pack("!I60x", port) for port in ports)
        self._framer = Framer()
        self._framer.version = ofp.OFP_VERSION
        self._rows: dict[int, _Row] = {}
        # The pending reading is given by its transaction id, its cookie and the cookie's mask.
        self._reading: tuple[int, ...] = 0, 0, 0
        self._asked = asyncio.Event()
        connection.connection_made(self)

    def write(self, data: bytes | bytearray | memoryview) -> None:
        began = process_time()
        for _, kind, xid, body in self._framer.feed(bytes(data)):
            if kind == ofp.OFPT_FLOW_MOD:
                self._change(body)
            elif kind == ofp.OFPT_BARRIER_REQUEST:
                self._send(ofp.OFPT_BARRIER_REPLY, xid, b"")
            elif kind == ofp.OFPT_HELLO:
                self._send(kind, xid, body)
            elif kind == ofp.OFPT_FEATURES_REQUEST:
                self._send(ofp.OFPT_FEATURES_REPLY, xid, bytes(24))
            elif kind != ofp.OFPT_MULTIPART_REQUEST:
                self._send(ofp.OFPT_ERROR, xid, _UNKNOWN_REQUEST)
            elif unpack("!H", body)[0] == ofp.OFPMP_PORT_DESC:
                self._send(ofp.OFPT_MULTIPART_REPLY, xid, body + self._ports)
            elif unpack("!H", body)[0] != ofp.OFPMP_FLOW:
                self._send(ofp.OFPT_ERROR, xid, _UNKNOWN_REQUEST)
            elif (asked := unpack("!24xQQ", body))[1] & COOKIE_MARK_MASK:
                # This request names single entries and is not part of a reading, so answer it at
                # once.
                self._send(ofp.OFPT_MULTIPART_REPLY, xid, next(self._parts(*asked)))
            else:
                self._reading = xid, *asked
                self._asked.set()
        self.seconds += process_time() - began

    def get_write_buffer_size(self) -> int:
        return 0

    def is_closing(self) -> bool:
        return False

    def abort(self) -> None:
        self._rows.clear()

    def carry(self, rates: Mapping[int, float], seconds: int) -> None:
        """Advance the counters by `seconds`, at the given bits a second for each cookie."""
        for cookie, row in self._rows.items():
            row.age += seconds
            row.octets += round(rates.get(cookie, 0.0) * seconds / 8)

    async def be_read(self) -> None:
        """Answer one reading, and return once the controller has handled it and asks again."""
        last = False
        while not last:
            await self._asked.wait()
            self._asked.clear()
            began, (xid, bits, mask) = process_time(), self._reading
            for part in self._parts(bits, mask):
                self._send(ofp.OFPT_MULTIPART_REPLY, xid, part)
            self.seconds += process_time() - began
            last = bits == mask
        await self._asked.wait()

    def _change(self, body: bytes) -> None:
        cookie, command, priority = _FLOW_MOD.unpack_from(body)
        self.changes += 1
        if command == ofp.OFPFC_ADD:
            self._rows[cookie] = _Row(priority, body[_FLOW_MOD.size :])
        else:
            self._rows.pop(cookie, None)

    def _parts(self, bits: int, mask: int) -> Iterator[bytes]:
        rows = [
            _FLOW_STATS.pack(_FLOW_STATS.size + len(r.rest), r.age, r.priority, cookie, r.octets)
            + r.rest
            for cookie, r in self._rows.items()
            if cookie & mask == bits
        ]
        for start in range(0, len(rows) + 1, _ROWS_PER_PART):
            end = start + _ROWS_PER_PART
            yield struct.pack("!HH4x", ofp.OFPMP_FLOW, end <= len(rows)) + b"".join(rows[start:end])

    def _send(self, kind: int, xid: int, body: bytes) -> None:
        message = struct.pack("!BBHI", ofp.OFP_VERSION, kind, 8 + len(body), xid) + body
        asyncio.get_running_loop().call_soon(self._connection.data_received, message)
