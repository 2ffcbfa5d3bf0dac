"""The API's clients: each one's token, role and limits."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, StrictBool, StrictInt, model_validator

from spillway.api.messages import Action
from spillway.api.settings import BadKey, Duration, Listed, Section
from spillway.api.values import Address, Id
from spillway.config.listening import Digests
from spillway.model.units import Networks

ONE_TOKEN = "give exactly one of token_file and token_sha256"


class Role(StrEnum):
    READER = "reader"
    CLIENT = "client"
    FIREWALL = "firewall"
    REPORTER = "reporter"
    OPERATOR = "operator"

    @property
    def sees_all(self) -> bool:
        """Whether it sees other clients' shunts."""
        return self in (Role.READER, Role.OPERATOR)


_OPERATOR_DEFAULTS: dict[str, object] = {
    "actions": list(Action),
    "open_ports": 2,
    "widest_block_ipv4": 8,
    "widest_block_ipv6": 16,
    "max_lifetime": "365d",
    "permanent_blocks": True,
    "table_share": 1.0,
}
_FIREWALL_DEFAULTS: dict[str, object] = {
    "actions": [Action.BYPASS, Action.BLOCK],
    "open_ports": 0,
    "sensors": [],
}
_REPORTER_DEFAULTS: dict[str, object] = {"rate": 1000.0, "burst": 5000}
_REPORTER_KEYS = {
    "addresses": "the addresses of its own transfer node",
    "report_to": "the name of Zeek's client",
}


class ClientConfig(Section):
    role: Role = Role.CLIENT
    token_file: Path | None = None
    token_sha256: Digests | None = None
    actions: Annotated[tuple[Action, ...], Listed] = (Action.BYPASS, Action.WHITELIST)
    domains: Annotated[tuple[Id, ...], Listed] | None = None
    local_nets: Networks | None = None
    sensors: Annotated[tuple[Id, ...], Listed] | None = None
    open_ports: Annotated[StrictInt, Field(ge=0, le=2)] = 1
    widest_block_ipv4: Annotated[StrictInt, Field(ge=1, le=32)] = 32
    widest_block_ipv6: Annotated[StrictInt, Field(ge=1, le=128)] = 64
    max_lifetime: Duration = 86400.0
    permanent_blocks: StrictBool = False
    rate: Annotated[float, Field(gt=0, le=1e6, strict=True)] = 200.0
    burst: Annotated[StrictInt, Field(ge=1, le=1_000_000)] = 1000
    table_share: Annotated[float, Field(gt=0, le=1, strict=True)] = 0.5
    never_bypass: Networks = ()
    never_block: Networks = ()
    # A reporter's: its node's own addresses, and the client that gets its reports.
    addresses: Annotated[tuple[Address, ...], Listed, Field(max_length=64)] = ()
    report_to: Id | None = None

    @property
    def has_token(self) -> bool:
        """Only the client that `scipass.client` names may have none."""
        return self.token_file is not None or self.token_sha256 is not None

    def reaches(self, domain: str) -> bool:
        """Whether it may read and change what is in this domain."""
        return self.domains is None or domain in self.domains

    @model_validator(mode="before")
    @classmethod
    def _fill_in_by_role(cls, table: object) -> object:
        if isinstance(table, dict) and table.get("role") == Role.OPERATOR:
            return _OPERATOR_DEFAULTS | table
        if isinstance(table, dict) and table.get("role") == Role.FIREWALL:
            return _FIREWALL_DEFAULTS | table
        if isinstance(table, dict) and table.get("role") == Role.REPORTER:
            return _REPORTER_DEFAULTS | table
        return table

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.token_file is not None and self.token_sha256 is not None:
            raise BadKey("token_file", ONE_TOKEN)
        if self.open_ports == 2 and self.role is not Role.OPERATOR:
            raise BadKey("open_ports", "only an operator may leave both ports open; use 0 or 1")
        for key, what in _REPORTER_KEYS.items():
            if self.role is Role.REPORTER and not getattr(self, key):
                raise BadKey(key, f"a reporter needs this: {what}")
            if self.role is not Role.REPORTER and getattr(self, key):
                raise BadKey(key, 'only a reporter has this; set role = "reporter"')
        return self
