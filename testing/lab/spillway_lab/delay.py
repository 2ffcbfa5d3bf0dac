"""Emulate the WAN with two tap devices, and delay every frame between them.

netem would do this, but many kernels lack it. Run as `python delay.py TAP TAP SECONDS`.
"""

import fcntl
import os
import select
import struct
import sys
import time
from collections import deque
from contextlib import suppress

_TUNSETIFF = 0x400454CA
_TAP_WITHOUT_HEADER = 0x0002 | 0x1000
MAX_QUEUED_FRAMES = 8192
_BURST = 32


def _open_tap(name: str) -> int:
    tap = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(tap, _TUNSETIFF, struct.pack("16sH", name.encode(), _TAP_WITHOUT_HEADER))
    return tap


def main(first: str, second: str, delay: float) -> None:
    a, b = _open_tap(first), _open_tap(second)
    other_end = {a: b, b: a}
    line: deque[tuple[float, int, bytes]] = deque()
    while True:
        timeout = max(0.0, line[0][0] - time.monotonic()) if line else None
        for tap in select.select([a, b], [], [], timeout)[0]:
            with suppress(BlockingIOError):
                for _ in range(_BURST):
                    frame = os.read(tap, 65536)
                    if len(line) < MAX_QUEUED_FRAMES:
                        line.append((time.monotonic() + delay, other_end[tap], frame))
        now = time.monotonic()
        while line and line[0][0] <= now:
            _, tap, frame = line.popleft()
            # A tap that is down refuses the frame, which is lost as on a cut cable.
            with suppress(OSError):
                os.write(tap, frame)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], float(sys.argv[3]))
