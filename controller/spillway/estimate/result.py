"""What an estimate says. These models are also its JSON, in which times are Unix seconds."""

from typing import Literal

from spillway.api.values import Outbound

Side = Literal["client", "server", "unknown", "both", "neither"]


class EstimateError(Exception):
    """There can be no estimate. The message is for the user."""


class Damage(Outbound):
    file: str
    lines: int
    first_line: int
    fault: str

    def describe(self) -> str:
        first = f"the first is line {self.first_line}: {self.fault}"
        return f"{self.file}: damaged lines: {self.lines:,}; {first}"


class Input(Outbound):
    files: int
    damaged_lines: int
    # This has the first few files with damaged lines.
    damage: list[Damage]
    # The files that were skipped, or not read to their end.
    problems: list[str]


class Settings(Outbound):
    threshold_bytes: int
    threshold_time: float
    idle_timeout: float


class SizeClass(Outbound):
    least_bytes: int
    connections: int
    bytes: int


class Large(Outbound):
    transfers: int
    connections: int
    bytes: int
    share: float


class Pair(Outbound):
    client: str
    server: str
    # Which of the two hosts is local.
    local: Side
    # The server's ports, each as "443" or as "50000-51000".
    ports: list[str]
    protocols: list[str]
    transfers: int
    connections: int
    bytes: int
    bytes_from_client: int
    bypassed_bytes: int


class Port(Outbound):
    proto: str
    port: int
    protocols: list[str]
    pairs: int
    transfers: int
    bytes: int


class Relief(Outbound):
    """The load that would leave the firewall, or the sensors."""

    bytes: int
    share: float
    peak_bits_per_second: int
    peak_at: float | None
    remaining_peak_bits_per_second: int


class Switch(Outbound):
    shunts: int
    peak_shunts: int
    peak_entries: int
    max_entries: int
    peak_shunts_per_second: int
    peak_changes_per_second: int
    mean_changes_per_second: float


class Outcome(Outbound):
    """What would become of some of the large transfers' bytes."""

    code: str
    policy: str
    bytes: int


class Period(Outbound):
    """Both rates are those of the period's busiest minute."""

    since: float
    until: float
    bits_per_second: int
    remaining_bits_per_second: int


class Gain(Outbound):
    firewall: Relief
    sensors: Relief
    switch: Switch
    outcomes: list[Outcome]
    over_time: list[Period]


class PolicyGain(Outbound):
    as_written: Gain
    # The policies that grant, but are disabled or only observed, and the gain with them on.
    switched_off: list[str]
    switched_on: Gain | None
    # For each policy that has any, the conditions that conn.log cannot answer.
    unanswerable: dict[str, list[str]]


class Estimate(Outbound):
    input: Input
    settings: Settings
    since: float
    until: float
    connections: int
    corrected_connections: int
    bytes: int
    peak_bits_per_second: int
    sizes: list[SizeClass]
    large: Large
    pairs: list[Pair]
    more_pairs: int
    services: list[Port]
    more_services: int
    # The gain if every large transfer across the border were approved.
    possible: Gain
    policy: PolicyGain | None
    starting_policy: str
    notes: list[str]
