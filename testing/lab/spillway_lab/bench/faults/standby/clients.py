"""Clients that place and remove blocks, holds and bypasses, and record what is confirmed."""

import asyncio
import itertools
import random
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, suppress
from ipaddress import IPv4Address
from time import monotonic

from spillway.api.client import Client, Unreachable
from spillway.api.holds import HoldRequest
from spillway.api.messages import Action, Flow, Prefix, Refusal, ShuntRequest
from spillway_lab.network import DTN

# Each shunt and hold has an address of its own from here on, which is also its id.
_FIRST_ADDRESS = IPv4Address("100.64.0.1")
SHORT_LIFETIME, LONG_LIFETIME = 2.0, 86400.0
# Beyond so many confirmed blocks or holds, the oldest is removed.
_MOST_BLOCKS, _MOST_HOLDS = 200, 100
_PAUSE, _UNANSWERED_AT_ONCE = 0.04, 20


def bypass_of(address: str, lifetime: float) -> ShuntRequest:
    ends = {"orig_h": DTN.ipv4, "orig_p": 40000, "resp_h": address, "resp_p": 50000}
    match = Flow.model_validate({"proto": "tcp", **ends})
    return ShuntRequest(action=Action.BYPASS, match=match, lifetime=lifetime, idle_timeout=lifetime)


class Clients:
    """One client finds the leader. The others each keep asking one controller, whatever it is."""

    def __init__(self, urls: Sequence[str], token: str, seed: int) -> None:
        # These are confirmed, and nobody has asked for their removal. The oldest come first.
        self.blocks: dict[str, None] = {}
        self.holds: dict[str, None] = {}
        # The removal of these is confirmed.
        self.removed: set[str] = set()
        # By address, the latest time at which a short bypass may end.
        self.deadlines: dict[str, float] = {}
        self.answers = Counter[str]()
        self._urls, self._token = [",".join(urls), *urls], token
        self._released: set[str] = set()
        self._random = random.Random(seed)
        self._addresses = (str(_FIRST_ADDRESS + number) for number in itertools.count())

    def new_address(self) -> str:
        return next(self._addresses)

    async def run(self, stopped: Callable[[], bool]) -> None:
        async with AsyncExitStack() as stack, asyncio.TaskGroup() as group:
            for url in self._urls:
                client = await stack.enter_async_context(Client(url, self._token))
                group.create_task(self._keep_asking(client, stopped))

    async def _keep_asking(self, client: Client, stopped: Callable[[], bool]) -> None:
        steps: set[asyncio.Task[None]] = set()
        pause = _PAUSE if len(client.urls) > 1 else 3 * _PAUSE
        while not stopped():
            if len(steps) < _UNANSWERED_AT_ONCE:
                steps.add(asyncio.create_task(self._step(client)))
            await asyncio.sleep(self._random.uniform(0, 2 * pause))
            for each in [each for each in steps if each.done()]:
                steps.remove(each)
                each.result()
        for each in steps:
            each.cancel()
        await asyncio.gather(*steps, return_exceptions=True)

    async def _step(self, client: Client) -> None:
        [step] = self._random.choices([self._bypass, self._block, self._hold], [4, 2, 1])
        with suppress(Unreachable, Refusal):
            await step(client, self.new_address())

    async def _bypass(self, client: Client, address: str) -> None:
        outcome = await client.request(address, bypass_of(address, SHORT_LIFETIME))
        self.deadlines[address] = monotonic() + SHORT_LIFETIME
        self._count("bypass", outcome.confirmed)

    async def _block(self, client: Client, address: str) -> None:
        if len(self.blocks) > _MOST_BLOCKS:
            del self.blocks[oldest := next(iter(self.blocks))]
            if self._count("revoke", (await client.revoke(oldest)).confirmed):
                self.removed.add(oldest)
            return
        match = Prefix.model_validate({"prefix": address})
        request = ShuntRequest(action=Action.BLOCK, match=match, permanent=True)
        if self._count("block", (await client.request(address, request)).confirmed):
            self.blocks[address] = None

    async def _hold(self, client: Client, address: str) -> None:
        placed = [hold.id for hold in (await client.holds()).holds]
        # Unconfirmed holds count too, since a controller takes only so many.
        if len(placed) > _MOST_HOLDS:
            self.holds.pop(placed[0], None)
            self._released.add(placed[0])
            if self._count("release", (await client.release_hold(placed[0])).confirmed):
                self.removed.add(placed[0])
            return
        request = HoldRequest(target=address, duration=LONG_LIFETIME)
        if self._count("hold", (await client.hold(address, request)).confirmed) and (
            address not in self._released
        ):
            self.holds[address] = None

    def _count(self, step: str, confirmed: bool) -> bool:
        self.answers[step if confirmed else "unconfirmed"] += 1
        return confirmed
