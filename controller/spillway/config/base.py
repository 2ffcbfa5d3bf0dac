"""What every section of the config shares."""

import difflib
from typing import Annotated

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    StrictInt,
    model_validator,
)

from spillway.api.values import Network
from spillway.config.units import Listen, parse_duration, parse_listen, parse_rate


class BadKey(ValueError):
    """A fault that a section finds in one of its keys, given by its path below the section."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


def _need_list(value: object) -> object:
    if not isinstance(value, list | tuple):
        raise ValueError("expected a list in square brackets")
    return value


Listed = BeforeValidator(_need_list)
# Higher numbers are OpenFlow's reserved ports, such as "flood" and "controller".
SwitchPort = Annotated[StrictInt, Field(ge=1, le=0xFFFFFF00)]
Networks = Annotated[tuple[Network, ...], Listed]
Duration = Annotated[float, PlainValidator(parse_duration)]
Rate = Annotated[float, PlainValidator(parse_rate)]
ListenAddress = Annotated[Listen, PlainValidator(parse_listen)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _know_every_key(cls, table: object) -> object:
        if not isinstance(table, dict):
            raise ValueError(f"expected a table with the keys {', '.join(cls.model_fields)}")
        for key in table:
            if key not in cls.model_fields:
                close = difflib.get_close_matches(key, cls.model_fields, n=1)
                hint = (
                    f"did you mean {close[0]}?" if close else f"use {', '.join(cls.model_fields)}"
                )
                raise BadKey(key, f"unknown key; {hint}")
        return table
