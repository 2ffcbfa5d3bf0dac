"""HTTP and WebSocket on bare sockets, for clients that are slow or break the protocol."""

import asyncio
import struct
from contextlib import asynccontextmanager

from spillway.api.messages import DEFAULT_PORT
from support import sites

API, SCIPASS = DEFAULT_PORT, 8080
UPGRADE = {
    "Connection": "upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "A" * 22 + "==",
}
TEXT, PING = 0x81, 0x89


def request(line, client, body=b"", headers=None):
    fields = {"Host": "localhost", "Content-Length": len(body)}
    if client:
        fields["Authorization"] = f"Bearer {sites.token_of(client)}"
    lines = "".join(f"{name}: {value}\r\n" for name, value in (fields | (headers or {})).items())
    return f"{line} HTTP/1.1\r\n{lines}\r\n".encode("latin-1") + body


def frame(payload, first_byte=TEXT):
    """Return a client's WebSocket frame, with a mask of zeros."""
    size = len(payload)
    length = bytes([0x80 | size]) if size < 126 else struct.pack("!BH", 0xFE, size)
    return bytes([first_byte]) + length + bytes(4) + payload


@asynccontextmanager
async def connection(port=API, source="127.0.0.1"):
    reader, writer = await asyncio.open_connection("127.0.0.1", port, local_addr=(source, 0))
    try:
        yield reader, writer
    finally:
        writer.transport.abort()
