"""The API's clients: each one's token, role and limits."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, StrictBool, StrictInt, model_validator

from spillway.api.messages import Action
from spillway.api.settings import BadKey, Duration, Listed, Section
from spillway.api.values import Address, Id
from spillway.model.units import Digests, Networks

ONE_TOKEN = "give exactly one of token_file and token_sha256"


class Role(StrEnum):
    """What a client's token may do."""

    READER = "reader"
    """Sees everything in its domains, and changes nothing."""
    CLIENT = "client"
    """Asks for shunts, sees and revokes its own, and reports sensors' loads."""
    FIREWALL = "firewall"
    """A firewall's agent: a `client` of one domain that also learns of all its bypasses."""
    SENSOR = "sensor"
    """The agent of one sensor in a sensor-only domain. It only runs that sensor's filter."""
    REPORTER = "reporter"
    """Only reports a transfer node's transfers."""
    OPERATOR = "operator"
    """Does what a `client` does. Within its domains it also sees everything, revokes anyone's
    shunts, places holds, and drains sensors and firewalls."""

    @property
    def sees_all(self) -> bool:
        """Whether the role sees other clients' shunts."""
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
    """A token and its limits. They bound what a wrong script or a compromised sensor can open."""

    role: Role = Role.CLIENT
    """What the token may do."""
    token_file: Path | None = None
    """A file that holds the token. Give this or `token_sha256`; only the client that
    `scipass.client` names may have neither."""
    token_sha256: Digests | None = None
    """The token's SHA-256 digest in hex, or a list of up to 8 that are all valid."""
    actions: Annotated[tuple[Action, ...], Listed] = (Action.BYPASS, Action.WHITELIST)
    """The actions that it may ask for. The default is all three for an operator, and `["bypass",
    "block"]` for a firewall."""
    domains: Annotated[tuple[Id, ...], Listed] | None = None
    """The domains where it may ask and read. The default is all. To block remote addresses,
    Zeek's client must have only one."""
    local_nets: Networks | None = None
    """The local hosts that its shunts may touch. The default is all. With this set, it blocks a
    remote host only together with a local one."""
    sensors: Annotated[tuple[Id, ...], Listed] | None = None
    """The sensors whose load it may report. The default is all in its domains, and none for a
    firewall."""
    open_ports: Annotated[StrictInt, Field(ge=0, le=2)] = 1
    """How many ports a bypass or whitelist may leave open. Only an operator may leave both open,
    or one of a UDP bypass. The default is 2 for an operator, and 0 for a firewall."""
    widest_block_ipv4: Annotated[StrictInt, Field(ge=1, le=32)] = 32
    """The shortest IPv4 prefix that it may block. The default for an operator is 8."""
    widest_block_ipv6: Annotated[StrictInt, Field(ge=1, le=128)] = 64
    """The shortest IPv6 prefix that it may block. The default for an operator is 16."""
    max_lifetime: Duration = 86400.0
    """The longest that a shunt lasts from its first install, renewals included. The default for
    an operator is 365 days."""
    permanent_blocks: StrictBool = False
    """Whether its blocks may have no end. The default for an operator is `true`."""
    rate: Annotated[float, Field(gt=0, le=1e6, strict=True)] = 200.0
    """How many requests and renewals it may make a second. Blocks are counted apart, and revokes
    are never limited. For a reporter it counts reports, and the default is 1000."""
    burst: Annotated[StrictInt, Field(ge=1, le=1_000_000)] = 1000
    """How many of them it may make at once. The default for a reporter is 5000."""
    table_share: Annotated[float, Field(gt=0, le=1, strict=True)] = 0.5
    """The share of a switch's table that it may fill. Its blocks may go beyond that by the
    switch's `block_reserve`. The default for an operator is 1.0."""
    never_bypass: Networks = ()
    """Prefixes that its bypasses and whitelists may not touch, besides the domain's."""
    never_block: Networks = ()
    """Prefixes that its blocks may not touch, besides the domain's."""
    addresses: Annotated[tuple[Address, ...], Listed, Field(max_length=64)] = ()
    """The addresses of a reporter's own transfer node. A reporter needs this."""
    report_to: Id | None = None
    """The client that gets a reporter's reports. A reporter needs this."""

    @property
    def has_token(self) -> bool:
        """Whether the client has a token. Only the one that `scipass.client` names may lack it."""
        return self.token_file is not None or self.token_sha256 is not None

    def reaches(self, domain: str) -> bool:
        """Return whether the client may read and change what is in this domain."""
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
