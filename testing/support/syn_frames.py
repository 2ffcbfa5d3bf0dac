"""Builds SYN frames with valid checksums, which a firewall requires."""

import socket
import struct
from ipaddress import ip_address

IPV4, IPV6, DOT1Q, DOT1AD, PPPOE, MPLS = 0x0800, 0x86DD, 0x8100, 0x88A8, 0x8864, 0x8847
_MACS = bytes.fromhex("020000000002020000000001")


def _checksum(data):
    data += bytes(len(data) % 2)
    return struct.pack("!H", -int.from_bytes(data) % 0xFFFF)


def syn(src, src_port, dst, dst_port, payload=b""):
    """Return an IP packet with a SYN, and its EtherType."""
    addresses = ip_address(src).packed + ip_address(dst).packed
    tcp = struct.pack("!HHIIBBHHH", src_port, dst_port, 1, 0, 0x50, 2, 1000, 0, 0) + payload
    pseudo_header = addresses + struct.pack("!HH", socket.IPPROTO_TCP, len(tcp))
    tcp = tcp[:16] + _checksum(pseudo_header + tcp) + tcp[18:]
    if ":" in src:
        header = struct.pack("!IHBB", 6 << 28, len(tcp), socket.IPPROTO_TCP, 64)
        return header + addresses + tcp, IPV6
    header = struct.pack("!BBHHHBB", 0x45, 0, 20 + len(tcp), 1, 0, 64, socket.IPPROTO_TCP)
    return header + _checksum(header + addresses) + addresses + tcp, IPV4


def frame(payload, ether_type, tags=()):
    """Return an Ethernet frame. `tags` has each VLAN tag's EtherType, the outermost first."""
    vlans = b"".join(struct.pack("!HH", tag, 100) for tag in tags)
    return _MACS + vlans + struct.pack("!H", ether_type) + payload


def syn_frame(*ends):
    return frame(*syn(*ends))
