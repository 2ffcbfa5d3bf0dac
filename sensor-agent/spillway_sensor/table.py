"""The filter's table: its entries, their deadlines and their counts."""

import struct
from collections.abc import Mapping
from contextlib import suppress

from spillway.api.sensor import ANY_VLAN, ENTRY, Counts
from spillway_sensor.libbpf import Map

_ONLY = bytes(4)
_PAIR = struct.Struct("QQ")


def _shape_bit(entry: bytes) -> int:
    """Return the bit for the fields that an entry leaves open, as filter.bpf.c numbers them."""
    _, _, first_port, second_port, vlan, _, _ = ENTRY.unpack(entry)
    return 1 << int((first_port == 0) + 2 * (second_port == 0) + 4 * (vlan == ANY_VLAN))


class Table:
    """An entry gets its counts before its deadline and loses them after it.

    So the counts name every entry that can drop a packet, even after a crash.
    """

    def __init__(self, maps: Mapping[str, Map]) -> None:
        self._deadlines, self._counts = maps["deadlines"], maps["counts"]
        self._shapes, self._totals = maps["shapes"], maps["totals"]
        self._use_shapes(sum({_shape_bit(entry) for entry in self.read()}))

    def put(self, entry: bytes, deadline: float) -> Counts:
        """Add an entry or move its deadline, which is by the monotonic clock. Return its counts."""
        if not self._in_use & (bit := _shape_bit(entry)):
            self._use_shapes(self._in_use | bit)
        with suppress(FileExistsError):
            self._counts.add(entry, bytes(_PAIR.size))
        try:
            self._deadlines.put(entry, struct.pack("Q", max(0, int(deadline * 1e9))))
        except OSError:
            self.delete(entry)
            raise
        return _PAIR.unpack(self._counts.get(entry))

    def delete(self, entry: bytes) -> Counts | None:
        """Delete an entry, and return its last counts if it was there."""
        with suppress(FileNotFoundError):
            self._deadlines.delete(entry)
        with suppress(FileNotFoundError):
            counts = _PAIR.unpack(self._counts.get(entry))
            self._counts.delete(entry)
            return counts
        return None

    def clear(self) -> None:
        for entry in self.read():
            self.delete(entry)

    def read(self) -> dict[bytes, Counts]:
        return {entry: _PAIR.unpack(counts) for entry, counts in self._counts.items()}

    def totals(self) -> tuple[int, int]:
        """Return the bytes that the filter has passed, and those that it has dropped."""
        passed, dropped = zip(
            *_PAIR.iter_unpack(self._totals.get(_ONLY, per_cpu=True)), strict=True
        )
        return sum(passed), sum(dropped)

    def _use_shapes(self, bits: int) -> None:
        self._shapes.put(_ONLY, struct.pack("I", bits))
        self._in_use = bits
