"""`Leadership`: a controller's part in the election of its site's leader."""

from collections.abc import Callable, Mapping
from typing import Protocol

from pydantic import BaseModel

from spillway.config.etcd import EtcdAccess


class Profile(BaseModel, frozen=True):
    """What a controller tells the others of itself."""

    url: str
    version: str
    # A digest of each part of its config.
    config: dict[str, str]
    # The switches that are connected to it.
    switches: list[str]
    # Why it could not take over, if it could not.
    problem: str | None = None
    reload_failed: bool = False
    # How many blocks and holds it has made without etcd, and would bring in as the leader.
    brings: int = 0


class Term(Protocol):
    """One controller's time as the leader."""

    @property
    def generation(self) -> int:
        """A number above that of every earlier term."""

    async def outrank(self, generation: int) -> bool:
        """Deal with a device that has seen a higher number, and return whether the term goes on.

        If this controller proves to be the leader still, its own number is raised above that one.
        """


class Leadership(Term, Protocol):
    """A controller stands by, and may then lead for one term. After that it starts afresh.

    Meanwhile its store follows the leader's. A leader that cannot reach the others goes on, until
    they or a device show that its term is over.
    """

    name: str
    # This is called whenever the others are to be told of this controller.
    describe: Callable[[], Profile]

    @property
    def problem(self) -> str | None:
        """Why this controller has no part in the election at present, if it has none."""

    @property
    def leader(self) -> str | None:
        """The leader's name, if there is one and it is known."""

    @property
    def has_lease(self) -> bool:
        """Whether this controller leads, and no other can have been elected yet."""

    @property
    def profiles(self) -> Mapping[str, Profile]:
        """The running controllers, by name. While there is a `problem`, only this one."""

    @property
    def unreachable(self) -> list[str]:
        """Those of etcd's endpoints that did not answer when each was last tried."""

    def clock_ahead(self, name: str) -> float | None:
        """Return how far another controller's wall clock is ahead of this one's, if it is known."""

    def configure(self, access: EtcdAccess) -> None: ...

    async def win(self) -> None:
        """Wait until this controller leads. Its store then has all that was ever confirmed."""

    async def lose(self) -> None:
        """Wait until its term is over."""

    def hand_over(self, name: str) -> None:
        """End the term. The named standby gets the lead once this controller has stopped."""
