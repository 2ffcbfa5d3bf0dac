"""What operators do with holds: see what one would end, place it, list them and release one."""

import asyncio
import heapq
from collections.abc import Mapping, Set
from itertools import islice

from spillway.api.holds import HoldList, HoldPreview, HoldRequest, HoldView, Target
from spillway.api.messages import Action, Code, Refusal
from spillway.backends.openflow.table import Claim
from spillway.config.clients import ClientConfig
from spillway.firewalls.handback import FirewallHandback
from spillway.interfaces.store import StoreError
from spillway.model.hold import Hold
from spillway.sensors.balancer import Balancer
from spillway.shunts import limits, sweep, views
from spillway.shunts.holds import reason_of
from spillway.shunts.live import ActiveShunt
from spillway.shunts.service import ShuntService
from spillway.shunts.suspensions import Suspensions
from spillway.storage.journal import Journal

# An answer waits this long for the shunts to end. They go on ending after it.
_PATIENCE = 5.0
_SHOWN = 20


class HoldService:
    def __init__(
        self,
        shunts: ShuntService,
        journal: Journal,
        balancers: Mapping[str, Balancer],
        ways_back: Mapping[str, FirewallHandback],
    ) -> None:
        self._ways_back = ways_back
        self._shunts = shunts
        self._holds = shunts.holds
        self._journal = journal
        self._switches = {name: balancer.switch for name, balancer in balancers.items()}
        self._suspensions = Suspensions(shunts.holds, balancers)
        self._sweeps: dict[str, asyncio.Future[list[BaseException | None]]] = {}

    def placed(self) -> list[HoldView]:
        return [self._view(hold) for hold in self._holds.placed.values()]

    def listing(self, client: ClientConfig, revokes: int) -> HoldList:
        """Every hold, and the newest revokes in the client's domains."""
        standing = reversed(self._holds.revokes.values())
        newest = islice((h for h in standing if any(map(client.reaches, h.domains or ()))), revokes)
        return HoldList(holds=self.placed(), revokes=[self._view(hold) for hold in newest])

    def preview(self, client: ClientConfig, target: Target) -> HoldPreview:
        passing = [
            live
            for live in self._shunts.live.values()
            if live.shunt.action is not Action.BLOCK
            and (client.domains is None or live.shunt.domain in client.domains)
        ]
        rates = {live: live.rate for live in passing if live.falls_under(target)}
        busy = [live for live, rate in rates.items() if rate]
        ending = {live.claim for live in rates}
        suspended = {
            f"{domain}/{status.name}": (self._ways_back[domain], status)
            for domain, status in self._suspensions.under(target)
            if client.domains is None or domain in client.domains
        }
        standing = {name: status.rate for name, (_, status) in suspended.items()}
        bypasses = [live for live in busy if live.shunt.action is Action.BYPASS]
        unseen = [live for live in busy if not live.shunt.request.mirror]
        return HoldPreview(
            shunts=len(rates),
            rate=_freed(bypasses, ending) + sum(standing.values()),
            sensor_rate=_freed(unseen, ending) + sum(standing.values()),
            unmeasured=sum(rate is None for rate in rates.values()),
            busiest=[
                views.live_view(live)
                for live in heapq.nlargest(_SHOWN, rates, key=lambda live: rates[live] or 0)
            ],
            standing=list(standing),
            policies=sorted({live.shunt.request.policy for live in passing} - {""})[:_SHOWN],
            warnings=[
                f"TCP connections of {name} may stall: {why}"
                for name, (way_back, status) in suspended.items()
                if status.proto == "tcp" and (why := way_back.warning(unseen=status.allow_syn))
            ],
        )

    async def place(
        self, actor: str, client: ClientConfig, hold_id: str, request: HoldRequest
    ) -> HoldView:
        limits.check_operator(client)
        hold = self._holds.place(hold_id, request, actor, client.domains)
        reason = reason_of(hold)

        def why(live: ActiveShunt) -> str | None:
            covered = hold.reaches(live.shunt.domain) and live.falls_under(hold.parsed)
            return reason if covered else None

        ends = sweep.end_all(self._shunts, why, actor)
        done = asyncio.gather(*ends, self._suspensions.sent(), self._sync(), return_exceptions=True)
        self._sweeps = {name: each for name, each in self._sweeps.items() if not each.done()}
        self._sweeps[hold_id] = done
        await asyncio.wait([done], timeout=_PATIENCE)
        return self._view(hold)

    def release(self, actor: str, client: ClientConfig, hold_id: str) -> HoldView:
        limits.check_operator(client)
        if (hold := self._holds.find(hold_id)) is None:
            raise Refusal(Code.NOT_FOUND, f"there is no hold {hold_id}")
        if client.domains is not None and not (
            hold.domains is not None and set(hold.domains) <= set(client.domains)
        ):
            raise Refusal(Code.FORBIDDEN, f"hold {hold_id} reaches beyond this token's domains")
        self._holds.release(hold, actor)
        return self._view(hold).model_copy(update={"confirmed": True})

    async def _sync(self) -> None:
        if not await self._journal.sync():
            raise StoreError("the hold is not on the disk")

    def _view(self, hold: Hold) -> HoldView:
        ends = self._sweeps.get(hold.id)
        swept = ends is None or (ends.done() and not any(ends.result()))
        # A switch that is away, or refuses to delete, keeps its entries until it is reconciled.
        ready = all(switch.settled for name, switch in self._switches.items() if hold.reaches(name))
        return HoldView(
            id=hold.id,
            target=hold.target,
            reason=hold.reason,
            actor=hold.actor,
            since=hold.since,
            until=hold.until,
            domains=None if hold.domains is None else list(hold.domains),
            confirmed=swept and ready and self._journal.has_stored(hold),
        )


def _freed(lives: list[ActiveShunt], ending: Set[Claim]) -> float:
    """The rate of the entries that would go. Shunts may share one, and one that stays keeps it."""
    rates = {
        (live.switch, cookie): gauge.rate or 0.0
        for live in lives
        for cookie, gauge in live.claim.gauges.items()
        if cookie in live.claim.entries and ending >= set(live.switch.table.claims_on(cookie))
    }
    return sum(rates.values())
