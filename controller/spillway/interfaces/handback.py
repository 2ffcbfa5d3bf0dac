"""`Handback`: what the shunts of a domain need from its firewalls."""

from typing import Protocol

from spillway.model.shunt import ActiveShunt


class Handback(Protocol):
    """Keeps the firewalls ready to take back the connections that bypass them."""

    def keep(self, active: ActiveShunt) -> None:
        """Announce a shunt that is about to begin, or has a new deadline. This never waits."""

    async def prepare(self, *actives: ActiveShunt) -> list[str]:
        """Get ready for these to end. Return a warning for each, or "" if it will not stall."""

    def warning(self, *, unseen: bool = False) -> str | None:
        """Return why connections may stall on return. `unseen` ones opened past the firewall."""
