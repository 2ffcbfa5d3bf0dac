"""Keep standing bypasses out of the switch while a hold covers them."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial

from spillway.api.holds import Target
from spillway.api.status import StandingStatus
from spillway.backends.openflow.connection import Disconnected
from spillway.backends.openflow.switch import Switch
from spillway.model.hold import covers_standing
from spillway.model.standing import StandingBypass
from spillway.sensors.balancer import Balancer
from spillway.shunts.holds import HoldRegister, reason_of
from spillway.util.tasks import Tasks


class Suspensions:
    def __init__(self, holds: HoldRegister, balancers: Mapping[str, Balancer]) -> None:
        self._holds = holds
        self._balancers = balancers
        self._sending = Tasks()
        holds.on_change.append(self._follow)
        self._follow()

    async def sent(self) -> None:
        await self._sending.wait()

    def under(self, target: Target) -> Iterator[tuple[str, StandingStatus]]:
        """Those at work that such a hold would suspend, each with its domain."""
        for name, balancer in self._balancers.items():
            for status in balancer.standing.status():
                bypass = balancer.domain.standing_bypasses[status.name]
                if not status.suspended and covers_standing(target, bypass, balancer.domain):
                    yield name, status

    def _follow(self) -> None:
        for balancer in self._balancers.values():
            cookies = balancer.standing.follow(partial(self._why, balancer))
            if cookies and balancer.switch.connection is not None:
                self._sending.start(_send(balancer.switch, cookies))

    def _why(self, balancer: Balancer, bypass: StandingBypass) -> str | None:
        if balancer.domain.observe_only:
            return f"domain {balancer.name} is observe-only"
        for hold in self._holds.placed.values():
            if hold.reaches(balancer.name) and covers_standing(
                hold.parsed, bypass, balancer.domain
            ):
                return reason_of(hold)
        return None


async def _send(switch: Switch, cookies: list[int]) -> None:
    # The next reconciliation does it otherwise.
    with suppress(Disconnected):
        await switch.sync(cookies)
