"""Sensor groups, and how traffic is balanced over them."""

from typing import Annotated

from pydantic import Field, StrictBool, StrictInt

from spillway.api.settings import Duration, Section
from spillway.api.values import Id, IPNetwork, Text
from spillway.config.base import Rate, SwitchPort

MAX_PREFIXES = 16_384


class SensorGroup(Section):
    sensors: Annotated[dict[Id, SwitchPort], Field(min_length=1, max_length=16)]
    capacity: Rate = 10e9
    enabled: StrictBool = True
    description: Text = ""


class BalancerConfig(Section):
    adaptive: StrictBool = True
    interval: Duration = 10.0
    max_prefixes: Annotated[StrictInt, Field(ge=1, le=MAX_PREFIXES)] | None = None
    longest_ipv4: Annotated[StrictInt, Field(ge=1, le=32)] = 32
    longest_ipv6: Annotated[StrictInt, Field(ge=1, le=128)] = 128
    tolerance: Annotated[float, Field(ge=0.03, le=10, strict=True)] = 0.15
    min_load: Annotated[float, Field(ge=0, le=1, strict=True)] = 0.02
    use_load: StrictBool = True
    silence: Duration = 30.0
    hold_down: Duration = 10.0

    def bits_to_split(self, prefix: IPNetwork) -> int:
        """How many times over a prefix may still be halved."""
        longest = self.longest_ipv4 if prefix.version == 4 else self.longest_ipv6
        return max(0, longest - prefix.prefixlen)
