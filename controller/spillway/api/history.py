"""Questions about the past: which shunts there were, and who did what."""

from typing import Annotated, Literal

from pydantic import Field

from spillway.api.messages import MAX_PAGE, Action
from spillway.api.values import Id, Network, Outbound, Params, Text

Time = Annotated[float, Field(allow_inf_nan=False)]


class _Query(Params):
    since: Time | None = None
    """The start of the period, in seconds since the epoch."""
    until: Time | None = None
    """The end of the period, in seconds since the epoch."""
    client: Id | None = None
    """Only this client's shunts."""
    id: Id | None = None
    """Only shunts with this id."""
    limit: Annotated[int, Field(ge=1, le=MAX_PAGE)] = 100
    """The most rows on a page."""


class HistoryQuery(_Query):
    """Shunts that were live at any time from `since` to `until`."""

    state: Literal["live", "ended"] | None = None
    """Only live shunts, or only ended ones."""
    action: Action | None = None
    """Only shunts with this action."""
    domain: Id | None = None
    """Only shunts in this domain."""
    policy: Text | None = None
    """Only shunts under this policy."""
    user: Text | None = None
    """Only shunts of this user."""
    path: Text | None = None
    """Only shunts whose path begins with this."""
    host: Network | None = None
    """Only shunts with either end in this address or prefix."""
    after: Annotated[str, Field(pattern=r"^-?[0-9]{1,20}(\.[0-9]{1,30})?/[^/]*/[^/]*$")] | None = (
        None
    )
    """The `next` of the previous page."""


class AuditQuery(_Query):
    actor: Id | None = None
    """Only what this token did."""
    event: Id | None = None
    """Only this kind of event."""
    after: Annotated[int, Field(ge=0, lt=2**63)] | None = None
    """The `next` of the previous page."""


class AuditView(Outbound):
    """One event of the audit trail."""

    seq: int
    """The event's number."""
    at: float
    """When it happened, in seconds since the epoch."""
    actor: str | None
    """The name of the token that acted. Null if the controller acted by itself."""
    event: str
    """The kind of event, such as `installed` or `held`."""
    client: str | None
    """The client of the shunt, if the event is about one."""
    id: str | None
    """The id of the shunt, if the event is about one."""
    detail: str
    """What happened, for people."""


class AuditPage(Outbound):
    events: list[AuditView]
    """The events on this page, newest first."""
    next: str | None
    """The value of `after` for the next page. Null on the last page."""
