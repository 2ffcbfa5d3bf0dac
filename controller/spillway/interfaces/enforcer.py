"""`Enforcer`: carries out one domain's shunts on a device.

`testing/contract` has the tests that every enforcer must pass.
"""

from collections.abc import Awaitable, Collection
from typing import Protocol

from spillway.model.shunt import ByteCounters, Key, Shunt


class Enforcer(Protocol):
    """Keeps a device in line with the shunts that it has been given.

    The device must end each shunt at its deadline by itself, even if the controller is dead.
    Deadlines are readings of the monotonic clock, and None means never. The enforcer reconciles
    the device whenever it connects and at intervals, and reports that to a `DeviceListener`.

    If the domain has several devices, "the device" means all of them.
    """

    @property
    def settled(self) -> bool:
        """Whether the device is known to have nothing left of any shunt that was removed."""

    def check_ready(self) -> None:
        """Raise `Refusal` unless the device can take a change now."""

    def check(self, shunt: Shunt) -> None:
        """Raise `Refusal` if the device cannot carry out this shunt, or not safely."""

    def check_room(self, shunt: Shunt, share: float) -> None:
        """Raise `Refusal` unless the device, and the client's `share` of it, has room."""

    def add(
        self, shunt: Shunt, deadline: float | None, counters: ByteCounters, share: float | None
    ) -> None:
        """Take on a shunt, and keep its `counters` up to date. Nothing is sent yet.

        With a `share`, first do as `check_room` does. A restored shunt has none, and is never
        refused: reconciliation installs it, or reports that the device refused it.
        """

    def move_deadline(self, key: Key, deadline: float | None) -> None:
        """Give a shunt another deadline. Nothing is sent yet."""

    async def install(self, key: Key) -> None:
        """Send a shunt as it now is. Return once the device has confirmed it, or raise `Refusal`.

        After a refusal the device may have part of the change, so the caller must take it back.
        """

    def update(self, shunts: Collection[Shunt]) -> Awaitable[object]:
        """Follow a change of these shunts' sensors or crossings, the config or the capabilities."""

    async def remove(self, keys: Collection[Key], *, read: bool) -> bool:
        """Remove shunts, and return whether the device confirmed that. This never refuses.

        With `read`, their counters are read a last time. Reconciliation removes what is left.
        """

    def is_installed(self, key: Key) -> bool:
        """Return whether the device is known to have the whole shunt."""

    def rate(self, key: Key) -> float | None:
        """Return a shunt's bits a second in both directions, or None if that is not known."""

    def rate_freed(self, keys: Collection[Key], leaving: Collection[Key]) -> float:
        """Return the traffic of `keys` that would lose its shunt if all of `leaving` ended."""
