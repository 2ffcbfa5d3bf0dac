"""A client that keeps asking for, renewing and revoking shunts, and keeps the ledger."""

import asyncio
import math
import random
from collections import Counter
from collections.abc import Awaitable, Callable, Set
from functools import partial
from time import monotonic

from spillway.api.client import DEFAULT_URL, Client, Unreachable
from spillway.api.messages import Action, Outcome, Refusal
from spillway_lab.bench.faults.ledger import MAX_SHUNTS, Account
from spillway_lab.requirements import LabError

_WORKERS = 3
_PAUSE = 0.15
# Short ones reach their deadlines during faults. Long ones keep any damage until it is judged.
_SHORT, LONG = (2.0, 7.0), 3000.0
_LONG_LIVED = 24
_NO_ROOM = "the switch refused it"


class Churn:
    def __init__(self, token: str, seed: int) -> None:
        self.accounts: dict[int, Account] = {}
        # The ids that the judge has doubts about. A revoke or a renewal would hide the evidence.
        self.spared: Set[str] = frozenset()
        self.answers: Counter[str] = Counter()
        self.refusals: Counter[str] = Counter()
        # So many of the next steps are revokes of lasting shunts.
        self.revokes_owed = 0
        self._token = token
        self._chance = random.Random(seed)
        self._live: set[int] = set()

    async def run(self, stopped: Callable[[], bool]) -> None:
        async with Client(DEFAULT_URL, self._token) as api, asyncio.TaskGroup() as group:
            workers = [group.create_task(self._work(api)) for _ in range(_WORKERS)]
            while not stopped():
                await asyncio.wait(workers, timeout=_PAUSE)
            for worker in workers:
                worker.cancel()

    def lasting(self, action: Action) -> list[Account]:
        """The confirmed shunts that will not end by themselves in the next minutes."""
        soon = monotonic() + 120
        accounts = self.accounts.copy().values()
        return [a for a in accounts if a.action is action and a.kept_until > soon and not a.busy]

    async def _work(self, api: Client) -> None:
        chance = self._chance
        while True:
            await asyncio.sleep(chance.uniform(0, 2 * _PAUSE))
            await self._follow_up(api)
            now = monotonic()
            self._live = {n for n in self._live if self.accounts[n].ends_by > now}
            live = (self.accounts[number] for number in sorted(self._live))
            free = [a for a in live if not a.busy and a.id not in self.spared]
            lasting = [a for a in free if a.kept_until > now + LONG / 2]
            timed = [a for a in free if a.kept_until < math.inf]
            draw = chance.random()
            if len(lasting) > _LONG_LIVED or (lasting and self.revokes_owed):
                self.revokes_owed = max(0, self.revokes_owed - 1)
                await self._revoke(api, chance.choice(lasting))
            elif draw < 0.1 and (brief := [a for a in free if a not in lasting]):
                await self._revoke(api, chance.choice(brief))
            elif draw < 0.3 and timed:
                await self._renew(api, chance.choice(timed))
            else:
                await self._request(api)

    async def _request(self, api: Client) -> None:
        if len(self.accounts) == MAX_SHUNTS:
            raise LabError(f"the benchmark has addresses for only {MAX_SHUNTS} shunts")
        action = self._chance.choice([Action.BYPASS, Action.BYPASS, Action.BLOCK])
        longest = LONG if action is Action.BYPASS else self._chance.choice([LONG, math.inf])
        lifetime = self._chance.choice([self._chance.uniform(*_SHORT), longest])
        account = Account(len(self.accounts), action)
        self._live.add(account.number)
        request = account.request(lifetime)
        await self._extend(api, account, lifetime, partial(api.request, account.id, request))

    async def _renew(self, api: Client, account: Account) -> None:
        lifetime = max(0, account.ends_by - monotonic()) + self._chance.uniform(*_SHORT)
        await self._extend(api, account, lifetime, partial(api.renew, account.id, lifetime))

    async def _extend(
        self, api: Client, account: Account, lifetime: float, ask: Callable[[], Awaitable[Outcome]]
    ) -> None:
        kind = "renewal" if account.number in self.accounts else account.action.value
        self.accounts[account.number], sent = account.asked(), monotonic()
        answer, repeated = await self._insist(ask)
        now = monotonic()
        if isinstance(answer, Refusal):
            account = account.refused(lifetime, now)
            if repeated and kind == "renewal":
                # An earlier try may have been granted. Only a revoke makes the books certain.
                await self._revoke(api, account)
                return
        elif answer.status == "installed":
            self.answers[kind] += 1
            account = account.granted(lifetime, sent, now)
        elif account.kept_until > now + 1 and not _gave_way(account, answer):
            # It has ended too soon. The books stay as they were, for the judge to find that.
            account = account.refused(lifetime, now)
        else:
            account = account.refused(lifetime, now).ended(now, confirmed=False)
        self.accounts[account.number] = account

    async def _revoke(self, api: Client, account: Account) -> None:
        self.accounts[account.number] = account.revoking()
        answer, _ = await self._insist(lambda: api.revoke(account.id))
        if isinstance(answer, Refusal):
            raise LabError(f"the controller refused to revoke {account.id}: {answer}")
        self.answers["revoke"] += 1
        self.accounts[account.number] = account.ended(monotonic(), confirmed=answer.confirmed)

    async def _follow_up(self, api: Client) -> None:
        """A bypass may give way in a full table, if the controller says so when asked."""
        for number in sorted(self._live):
            account = self.accounts[number]
            if account.id in self.spared and account.action is Action.BYPASS and not account.busy:
                answer, _ = await self._insist(partial(api.get, account.id))
                if _gave_way(account, answer) and self.accounts[number] is account:
                    self.answers["gave_way"] += 1
                    self.accounts[number] = account.ended(monotonic(), confirmed=False)

    async def _insist(
        self, ask: Callable[[], Awaitable[Outcome]]
    ) -> tuple[Outcome | Refusal, bool]:
        """Ask until there is an answer, and say if that took more than one try."""
        repeated = False
        while True:
            try:
                return await ask(), repeated
            except Refusal as refusal:
                self.refusals["store" if "store" in refusal.reason else refusal.code] += 1
                return refusal, repeated
            except Unreachable:
                repeated = True
                await asyncio.sleep(_PAUSE)


def _gave_way(account: Account, answer: Outcome | Refusal) -> bool:
    return account.action is Action.BYPASS and answer.reason.startswith(_NO_ROOM)
