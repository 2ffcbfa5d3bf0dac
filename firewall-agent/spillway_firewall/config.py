"""The agent's TOML config. docs/reference/firewall-agent.md describes it."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, Field, StrictBool, StrictInt, model_validator

from spillway.api.client import check_url
from spillway.api.settings import BadKey, Duration, Section

# A name that matches this pattern is safe to put into a ruleset or a command.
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
    interface: Interface | None = None
    """The interface on the link between the members."""
    take_ruleset: StrictBool = False
    """Replace **the host's whole ruleset** with the controller's."""
    # The length is limited because the path of a socket in this folder must fit into 108 bytes.
    run_dir: Annotated[str, Field(pattern=r"^/[A-Za-z0-9/._-]{1,80}$")] = "/run/spillway-firewall"
    """The folder for conntrackd's files. The agent must be able to write there."""
    state_dir: Annotated[str, Field(pattern=r"^/[^\x00]*$")] = "/var/lib/spillway-firewall"
    """The folder for the controller's last good ruleset. It must outlast a reboot."""
    refresh: Annotated[Duration, Field(ge=1)] = 20.0
    """How often the member replicates its entries again. Established TCP connections are
    included every twelfth time."""

    @property
    def is_member(self) -> bool:
        return self.take_ruleset or self.interface is not None


class Config(Section):
    url: Annotated[str, AfterValidator(check_url)] | None = None
    """The URL of the controller's API. With a standby, give each one's, with commas between. The
    default is `SPILLWAY_URL`."""
    token_file: Path | None = None
    """A file with the agent's token. The default is `SPILLWAY_TOKEN`, or the file that
    `SPILLWAY_TOKEN_FILE` names."""
    ca_file: Path | None = None
    """The certificate of a private CA, for https. The default is the system's CAs."""
    routed: StrictBool = False
    """The firewall is a router, and not a bridge."""
    lan_interface: Interface | None = None
    """The firewall's interface towards the LAN, for `spillway-firewall rules`."""
    wan_interface: Interface | None = None
    """The firewall's interface towards the WAN, for `spillway-firewall rules`."""
    lan_number: Nibble = 1
    """The number that stands for the LAN port in marks."""
    wan_number: Nibble = 2
    """The number that stands for the WAN port in marks."""
    mark_actions: Annotated[dict[Nibble, Verdict], BeforeValidator(_read_actions)] = Field(
        default_factory=lambda: dict(enumerate(Verdict))
    )
    """The meaning of each action number, from 0 to 15: `"ignore"`, `"shunt"` or `"block"`. One
    number must mean `"ignore"`."""
    shunt_idle_timeout: Duration = 60.0
    """A bypass from a mark ends after this long without traffic."""
    block_idle_timeout: Duration = 300.0
    """A block from a mark ends after this long without traffic."""
    linger: Annotated[Duration, Field(ge=1, le=30 * 86400)] = 3600.0
    """How long a connection may stay silent after its bypass has ended. The kernel's own timeout
    applies if it is shorter."""
    cluster: ClusterConfig = ClusterConfig()
    """The settings for a member of a firewall cluster."""

    def number_of(self, verdict: Verdict) -> int | None:
        return next((n for n, each in self.mark_actions.items() if each is verdict), None)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.lan_number == self.wan_number:
            raise BadKey("wan_number", "lan_number is the same; each side needs its own")
        if self.lan_interface is not None and self.lan_interface == self.wan_interface:
            raise BadKey("wan_interface", "lan_interface is the same; each side needs its own")
        if self.number_of(Verdict.IGNORE) is None:
            raise BadKey("mark_actions", 'needs an "ignore", which marks what an operator revoked')
        if self.routed and self.cluster.is_member:
            raise BadKey(
                "cluster",
                "a routing firewall cannot be a member, because the switch moves traffic between "
                "members without changing its MAC addresses; remove cluster, or routed",
            )
        return self
