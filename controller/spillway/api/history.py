"""Questions about the past: which shunts there were, and who did what."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from spillway.api.messages import MAX_PAGE, Action
from spillway.api.values import Id, Network, Outbound, Text

Time = Annotated[float, Field(allow_inf_nan=False)]


class _Query(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    since: Time | None = None
    until: Time | None = None
    client: Id | None = None
    id: Id | None = None
    limit: Annotated[int, Field(ge=1, le=MAX_PAGE)] = 100


class HistoryQuery(_Query):
    """Shunts that were live at any time from `since` to `until`."""

    state: Literal["live", "ended"] | None = None
    action: Action | None = None
    domain: Id | None = None
    policy: Text | None = None
    user: Text | None = None
    # What the path begins with.
    path: Text | None = None
    # Either end.
    host: Network | None = None
    after: Annotated[str, Field(pattern=r"^-?[0-9]{1,20}(\.[0-9]{1,30})?/[^/]*/[^/]*$")] | None = (
        None
    )


class AuditQuery(_Query):
    actor: Id | None = None
    event: Id | None = None
    after: Annotated[int, Field(ge=0, lt=2**63)] | None = None


class AuditView(Outbound):
    seq: int
    at: float
    # The token's name, or None where the controller acted by itself.
    actor: str | None
    event: str
    # The shunt's, if it is about one.
    client: str | None
    id: str | None
    detail: str


class AuditPage(Outbound):
    events: list[AuditView]
    next: str | None
