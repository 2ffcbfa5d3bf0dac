"""Make the frames of a flow, and run them through a loaded XDP program."""

import ctypes
import socket
import struct
from typing import NamedTuple

from spillway.api.messages import Flow
from spillway_sensor import libbpf

ACK = 0x10
_XDP_DROP = 1
# The first fields of libbpf's bpf_test_run_opts: its size, the frame and the frame's length, and
# then the verdict, the number of runs and their mean duration.
_TEST_RUN = struct.Struct("NP8xI4x24xIiI4x")


def frame_of(flow: Flow, size: int = 0, *, flags: int = ACK, back: bool = False) -> bytes:
    """Return a frame of at least `size` bytes from the flow's originator, or `back` to it."""
    ends = [(flow.orig_h, flow.orig_p), (flow.resp_h, flow.resp_p)]
    (source, source_port), (target, target_port) = reversed(ends) if back else ends
    proto = socket.IPPROTO_TCP if flow.proto == "tcp" else socket.IPPROTO_UDP
    tag = struct.pack("!HH", 0x8100, flow.vlan) if flow.vlan else b""
    length = max(20, size - 14 - len(tag) - (20 if source.version == 4 else 40))
    rest = (1, 1, 0x50, flags) if flow.proto == "tcp" else (length << 16, 0, 0, 0)
    body = struct.pack("!HHIIBB", source_port, target_port, *rest).ljust(length, b"\0")
    if source.version == 4:
        header = struct.pack("!HBxH4xBBxx", 0x0800, 0x45, 20 + length, 64, proto)
    else:
        header = struct.pack("!HIHBB", 0x86DD, 6 << 28, length, proto, 64)
    macs = bytes.fromhex("020000000002 020000000001")
    return macs + tag + header + source.packed + target.packed + body


class Run(NamedTuple):
    dropped: bool
    nanoseconds: int


def run_through(program: libbpf.Program, frame: bytes, repeats: int = 1) -> Run:
    """Have the kernel run a program on a frame, and time it."""
    data = ctypes.create_string_buffer(frame, len(frame))
    packed = _TEST_RUN.pack(_TEST_RUN.size, ctypes.addressof(data), len(frame), 0, repeats, 0)
    options = ctypes.create_string_buffer(packed, len(packed))
    libbpf.call("bpf_prog_test_run_opts", program.descriptor, options)
    *_, verdict, _, duration = _TEST_RUN.unpack(options.raw)
    return Run(verdict == _XDP_DROP, duration)
