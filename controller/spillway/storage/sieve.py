"""Most requests have a new id, and need not wait while the store is searched for it."""

from collections.abc import Hashable, Iterable

# 2 MiB. After a million ids, one new one in 17 is searched for all the same.
BITS = 1 << 24


class Sieve:
    """Every key that was added is in it, and so are a few others."""

    def __init__(self, keys: Iterable[Hashable]) -> None:
        self._bytes = bytearray(BITS // 8)
        for key in keys:
            self.add(key)

    def add(self, key: Hashable) -> None:
        index, bit = divmod(hash(key) % BITS, 8)
        self._bytes[index] |= 1 << bit

    def __contains__(self, key: Hashable) -> bool:
        index, bit = divmod(hash(key) % BITS, 8)
        return bool(self._bytes[index] >> bit & 1)
