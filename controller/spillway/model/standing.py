"""The config of a standing bypass: between one local host and any peer, with no timeout."""

import re
from functools import cached_property
from itertools import combinations
from typing import Annotated, Literal

from pydantic import Field, PlainValidator, StrictBool

from spillway.api.settings import BadKey, Listed, Section
from spillway.api.values import Address

Side = Literal["host", "peer"]


def _parse_ports(value: object) -> range:
    parts = re.fullmatch(r" *([0-9]{1,5})(?: *- *([0-9]{1,5}))? *", str(value))
    # Port 0 is what a switch reads from a fragment.
    if not parts or not 0 < int(parts[1]) <= int(parts[2] or parts[1]) < 65536:
        raise ValueError('expected a port from 1 to 65535, or a rising range such as "5201-5210"')
    return range(int(parts[1]), int(parts[2] or parts[1]) + 1)


class StandingBypass(Section):
    host: Address
    """One local address. A host with IPv4 and IPv6 needs two standing bypasses."""
    proto: Literal["tcp", "udp"]
    """The protocol."""
    ports: Annotated[
        tuple[Annotated[range, PlainValidator(_parse_ports)], ...],
        Listed,
        Field(min_length=1, max_length=64),
    ]
    """Ports and ranges, such as `[5001, "5201-5210"]`."""
    side: Literal["host", "peer", "either"] = "host"
    """Whose ports they are: the host's, for tests that it serves; the peer's, for those that it
    starts; or either's. The other end may use any port."""
    allow_syn: StrictBool = False
    """Let SYNs skip the firewall too. Around a firewall, a TCP standing bypass needs this or a
    switch that matches TCP flags."""

    @property
    def sides(self) -> tuple[Side, ...]:
        return ("host", "peer") if self.side == "either" else (self.side,)

    @cached_property
    def ranges(self) -> list[range]:
        """The ports in order, with adjacent ranges joined."""
        joined: list[range] = []
        for ports in sorted(self.ports, key=lambda ports: ports.start):
            if joined and ports.start <= joined[-1].stop:
                joined[-1] = range(joined[-1].start, max(joined[-1].stop, ports.stop))
            else:
                joined.append(ports)
        return joined

    @property
    def ports_text(self) -> str:
        return ",".join(f"{r[0]}-{r[-1]}" if len(r) > 1 else str(r[0]) for r in self.ranges)


def check_apart(bypasses: dict[str, StandingBypass]) -> None:
    """Refuse two that overlap, since they could not be counted or suspended apart."""
    for (first, one), (second, other) in combinations(bypasses.items(), 2):
        alike = (one.host, one.proto) == (other.host, other.proto) and {*one.sides} & {*other.sides}
        if alike and any(a[0] <= b[-1] and b[0] <= a[-1] for a in one.ranges for b in other.ranges):
            raise BadKey(
                f"standing_bypasses.{second}.ports", f"{first} has some of them; list each once"
            )
