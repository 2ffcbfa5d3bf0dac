"""Searching the live shunts, and asking whose a token is."""

from typing import Annotated, Literal

from pydantic import Field

from spillway.api.messages import Action, ShuntView
from spillway.api.values import Outbound, Params

MAX_FOUND = 100


class Identity(Outbound):
    name: str
    """The name of the token's client."""
    role: str
    """The client's role."""


class Search(Params):
    q: Annotated[str, Field(max_length=200)] = ""
    """Words that a shunt must all have. An address or a prefix matches either end."""
    action: Action | None = None
    """Only shunts with this action."""
    sort: Literal["rate", "bytes", "deadline", "installed_at"] = "rate"
    """The value to sort by."""
    descending: bool = True
    """Put the largest value first."""
    offset: Annotated[int, Field(ge=0, le=1_000_000)] = 0
    """How many matching shunts to skip."""
    limit: Annotated[int, Field(ge=1, le=MAX_FOUND)] = 25
    """The most shunts to return."""
    follow: Annotated[str, Field(max_length=4096)] = ""
    """Shunts to return whether they match or not, as CLIENT/ID, separated by commas."""


class PolicyTotal(Outbound):
    """The live bypasses of one policy."""

    policy: str
    """The policy's name."""
    shunts: int
    """How many bypasses it has."""
    rate: float | None
    """Their bits a second. Null while none of them has a known rate."""


class Found(Outbound):
    """The result of a search."""

    now: float
    """The controller's clock, by which the deadlines are set."""
    total: int
    """How many live shunts the token may see."""
    matching: int
    """How many of them match."""
    shunts: list[ShuntView]
    """The matching shunts on this page."""
    followed: list[ShuntView]
    """The shunts of `follow` that are still live."""
    policies: list[PolicyTotal]
    """The policies whose bypasses carry most, whatever was searched for."""
