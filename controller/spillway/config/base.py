"""The kinds of values that several sections of the config have."""

from typing import Annotated

from pydantic import Field, PlainValidator, StrictInt

from spillway.api.settings import Listed
from spillway.api.values import Network
from spillway.config.units import Listen, parse_listen, parse_rate

# Higher numbers are OpenFlow's reserved ports, such as "flood" and "controller".
SwitchPort = Annotated[StrictInt, Field(ge=1, le=0xFFFFFF00)]
Networks = Annotated[tuple[Network, ...], Listed]
Rate = Annotated[float, PlainValidator(parse_rate)]
ListenAddress = Annotated[Listen, PlainValidator(parse_listen)]
