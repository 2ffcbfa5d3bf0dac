"""What the messages of every stream are built on."""

from typing import Literal

from pydantic import BaseModel, ConfigDict


class Inbound(BaseModel):
    """From a client. A misspelt field could widen a match, so none is ignored."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True)


class Outbound(BaseModel):
    """From the controller. Clients ignore the fields that later versions add."""

    model_config = ConfigDict(frozen=True)


class Refused(Outbound):
    type: Literal["refused"] = "refused"
    code: str
    reason: str
    op: str | None = None
    id: str | None = None
