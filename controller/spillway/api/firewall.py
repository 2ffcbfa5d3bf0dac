"""What the controller and a firewall's agent say to each other. docs/api.md is the reference."""

from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from spillway.api.messages import Flow, Inbound, Outbound
from spillway.api.values import Text


class Bypass(Outbound):
    # The shunt's client and id.
    key: str
    match: Flow
    seconds_left: float


class Keep(Outbound):
    """The firewall does not see these connections, and must not forget them."""

    type: Literal["keep"] = "keep"
    bypasses: list[Bypass]


class InStep(Outbound):
    """Every live bypass has been named since this stream opened."""

    type: Literal["in_step"] = "in_step"


class Return(Outbound):
    """A bypass's connections are coming back to the firewall."""

    type: Literal["return"] = "return"
    key: str
    match: Flow


class ReadyOp(Inbound):
    """The answer to a `Return`."""

    op: Literal["ready"] = "ready"
    key: Text


Op = ReadyOp
Event = Keep | InStep | Return
OP: TypeAdapter[Op] = TypeAdapter(Op)
EVENT: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="type")])
