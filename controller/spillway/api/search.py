"""Searching the live shunts, and asking whose a token is."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

from spillway.api.messages import Action, ShuntView
from spillway.api.values import Outbound

MAX_FOUND = 100


class Identity(Outbound):
    name: str
    role: str


class Search(BaseModel):
    # Words that a shunt must all have. An address or a prefix matches either end.
    q: Annotated[str, Field(max_length=200)] = ""
    action: Action | None = None
    sort: Literal["rate", "bytes", "deadline", "installed_at"] = "rate"
    descending: bool = True
    offset: Annotated[int, Field(ge=0, le=1_000_000)] = 0
    limit: Annotated[int, Field(ge=1, le=MAX_FOUND)] = 25
    # CLIENT/ID of shunts to give as well, between commas.
    follow: Annotated[str, Field(max_length=4096)] = ""


class PolicyTotal(Outbound):
    policy: str
    shunts: int
    # None while none of them has a known rate.
    rate: float | None


class Found(Outbound):
    # The controller's clock, which deadlines are by.
    now: float
    total: int
    matching: int
    shunts: list[ShuntView]
    # Those of `follow` that are still live.
    followed: list[ShuntView]
    # The policies whose bypasses carry most, whatever was searched for.
    policies: list[PolicyTotal]
