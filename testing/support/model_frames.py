"""Turns the table model's packets into real frames."""

import struct

from support.model import ICMPV6, TCP, UDP


def frame_of(packet):
    """Return the packet's bytes, for the switch's own parser to read."""
    eth_type, payload = packet.as_read().eth_type, bytes(46)
    if packet.src is not None:
        ports = packet.src_port, packet.dst_port
        body = {
            TCP: struct.pack("!HHIIBBHHH", *ports, packet.seq, 1, 0x50, packet.flags, 1000, 0, 0),
            UDP: struct.pack("!HHHH", *ports, 48, 0),
            ICMPV6: bytes([packet.icmp_type]),
        }.get(packet.proto, b"")
        body, addresses = body.ljust(48, b"\0"), packet.src.packed + packet.dst.packed
        if packet.src.version == 4:
            offset = {None: 0, "first": 0x2000, "later": 6}[packet.fragment]
            header = struct.pack(
                "!BBHHHBBH", 0x45, 0, 20 + len(body), 1, offset, 64, packet.proto, 0
            )
        else:
            if packet.fragment:
                body = (
                    struct.pack("!BxHI", packet.proto, 1 if packet.fragment == "first" else 48, 1)
                    + body
                )
            header = struct.pack(
                "!IHBB", 6 << 28, len(body), 44 if packet.fragment else packet.proto, 255
            )
        payload = header + addresses + body
    tag = b"" if not packet.vlan else struct.pack("!HH", 0x8100, packet.vlan)
    dst_mac = "ff:ff:ff:ff:ff:ff" if packet.multicast else packet.dst_mac
    macs = bytes.fromhex((dst_mac + packet.src_mac).replace(":", ""))
    return macs + tag + struct.pack("!H", eth_type) + payload
