"""Read the headers of a frame that a switch has copied to the controller."""

import struct
from ipaddress import ip_address

from spillway.backends.openflow.entries import ETH_IP, PROTOCOLS, SYN
from spillway.model.crossings import Frame

# A copy has at most this many bytes of its frame, which is enough for the headers.
COPIED_BYTES = 128
_ETH_VLAN = 0x8100
_ETHERNET = struct.Struct("!6s6sH")
_TAG = struct.Struct("!HH")
# These have the header's length, the fragment's flags and offset, the protocol and the addresses.
_IPV4 = struct.Struct("!B5xHxB2x4s4s")
_IPV6 = struct.Struct("!6xBx16s16s")
# These have the ports, the bytes that tell one packet from the next, and TCP's flags.
_TCP = struct.Struct("!HH8sxB")
_UDP = struct.Struct("!HH4s")


def parse_frame(data: bytes) -> Frame | None:
    """Return None unless the frame is TCP or UDP, whole, and has at most one VLAN tag."""
    try:
        dst_mac, src_mac, kind = _ETHERNET.unpack_from(data)
        at, tag = _ETHERNET.size, 0
        if kind == _ETH_VLAN:
            tag, kind = _TAG.unpack_from(data, at)
            at += _TAG.size
        if kind == ETH_IP[4]:
            length, fragment, proto, src, dst = _IPV4.unpack_from(data, at)
            at += length % 16 * 4
            if fragment & 0x3FFF:
                return None
        elif kind == ETH_IP[6]:
            proto, src, dst = _IPV6.unpack_from(data, at)
            at += _IPV6.size
        else:
            return None
        if proto == PROTOCOLS["tcp"]:
            name, (src_port, dst_port, serial, flags) = "tcp", _TCP.unpack_from(data, at)
        elif proto == PROTOCOLS["udp"]:
            name, flags, (src_port, dst_port, serial) = "udp", 0, _UDP.unpack_from(data, at)
        else:
            return None
    except struct.error:
        return None
    ends = ip_address(src), src_port, ip_address(dst), dst_port
    return Frame(
        dst_mac.hex(":"), src_mac.hex(":"), tag % 4096, name, *ends, bool(flags & SYN), serial
    )
