"""Holds, as the API takes and shows them. docs/holds.md is the reference."""

import re
from dataclasses import dataclass
from typing import Annotated

from pydantic import AfterValidator, Field

from spillway.api.messages import ShuntView
from spillway.api.values import Inbound, IPNetwork, Outbound, Seconds, Text, parse_network

_ALL = "all"
_POLICY = "policy:"
# A slip of the finger in a prefix must not hold a policy that does not exist, and so nothing.
_LIKE_AN_ADDRESS = re.compile(
    r"^\d+[.,/]|\.\d+\.\d|/\d+$|^\[|::|^[0-9a-f]{4}:|:[0-9a-f]{1,4}:", re.IGNORECASE
)


@dataclass(frozen=True)
class Target:
    """A prefix, a policy or, with neither, everything."""

    prefix: IPNetwork | None = None
    policy: str | None = None

    def __str__(self) -> str:
        """As `parse_target` reads it."""
        if (name := self.policy) is None:
            return str(self.prefix or _ALL)
        odd = name.lower() == _ALL or name.startswith(_POLICY) or name != name.strip()
        return _POLICY + name if odd or _LIKE_AN_ADDRESS.search(name) else name


def parse_target(text: str) -> Target:
    if text.startswith(_POLICY):
        name = text.removeprefix(_POLICY)
    elif (name := text.strip()).lower() == _ALL:
        return Target()
    elif _LIKE_AN_ADDRESS.search(name):
        try:
            return Target(prefix=parse_network(name))
        except ValueError as error:
            raise ValueError(f"{error}; if it is a policy, put {_POLICY} before it") from None
    if not name:
        raise ValueError(f"expected a prefix, a policy's name or {_ALL}")
    return Target(policy=name)


TargetText = Annotated[Text, Field(min_length=1), AfterValidator(lambda t: str(parse_target(t)))]


class HoldRequest(Inbound):
    target: TargetText
    duration: Seconds
    reason: Text = ""


class HoldView(Outbound):
    id: str
    target: str
    reason: str
    actor: str
    since: float
    until: float
    # None for every domain.
    domains: list[str] | None = None
    # False until it is stored, and all that it covers has left the switches.
    confirmed: bool = True


class HoldList(Outbound):
    holds: list[HoldView]
    # The newest of the revokes that still keep their shunts from coming back.
    revokes: list[HoldView] = Field(default_factory=list)


class HoldPreview(Outbound):
    """What a hold would end."""

    shunts: int
    # Bits a second that would return to a firewall, and to the sensors.
    rate: float
    sensor_rate: float
    # How many of the shunts have no rate yet, and so are missing from those.
    unmeasured: int
    busiest: list[ShuntView]
    # The standing bypasses that it would suspend, as DOMAIN/NAME. The rates include theirs.
    standing: list[str]
    # Some policies of the live shunts, for one who has misspelt a name.
    policies: list[str]
    warnings: list[str] = Field(default_factory=list)
