"""The agent's TOML config. docs/firewall.md is the reference."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, Field, StrictBool, StrictInt, model_validator

from spillway.api.client import check_url
from spillway.api.settings import BadKey, Duration, Section

# Such a name is safe in a ruleset and in a command.
INTERFACE_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,14}$"
Interface = Annotated[str, Field(pattern=INTERFACE_PATTERN)]
Nibble = Annotated[StrictInt, Field(ge=0, le=15)]


class Verdict(StrEnum):
    IGNORE = "ignore"
    SHUNT = "shunt"
    BLOCK = "block"


def _read_actions(table: object) -> object:
    if not isinstance(table, dict) or not all(str(key) in map(str, range(16)) for key in table):
        raise ValueError('expected numbers from 0 to 15 and their actions, as in { 1 = "shunt" }')
    return {int(key): value for key, value in table.items()}


class ClusterConfig(Section):
    # The link to the other members.
    interface: Interface | None = None
    take_ruleset: StrictBool = False
    # A socket's path in it must fit into 108 bytes.
    run_dir: Annotated[str, Field(pattern=r"^/[A-Za-z0-9/._-]{1,80}$")] = "/run/spillway-firewall"
    # For the controller's last good ruleset.
    state_dir: Annotated[str, Field(pattern=r"^/[^\x00]*$")] = "/var/lib/spillway-firewall"
    refresh: Annotated[Duration, Field(ge=1)] = 20.0

    @property
    def is_member(self) -> bool:
        return self.take_ruleset or self.interface is not None


class Config(Section):
    url: Annotated[str, AfterValidator(check_url)] | None = None
    token_file: Path | None = None
    ca_file: Path | None = None
    # The bridge's two ports, and the numbers that stand for them in marks.
    lan_interface: Interface | None = None
    wan_interface: Interface | None = None
    lan_number: Nibble = 1
    wan_number: Nibble = 2
    mark_actions: Annotated[dict[Nibble, Verdict], BeforeValidator(_read_actions)] = Field(
        default_factory=lambda: dict(enumerate(Verdict))
    )
    shunt_idle_timeout: Duration = 60.0
    block_idle_timeout: Duration = 300.0
    linger: Annotated[Duration, Field(ge=1, le=30 * 86400)] = 3600.0
    cluster: ClusterConfig = ClusterConfig()

    def number_of(self, verdict: Verdict) -> int | None:
        return next((n for n, each in self.mark_actions.items() if each is verdict), None)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.lan_number == self.wan_number:
            raise BadKey("wan_number", "lan_number is the same; each side needs its own")
        if self.lan_interface is not None and self.lan_interface == self.wan_interface:
            raise BadKey("wan_interface", "lan_interface is the same; name the bridge's two ports")
        if self.number_of(Verdict.IGNORE) is None:
            raise BadKey("mark_actions", 'needs an "ignore", which marks what an operator revoked')
        return self
