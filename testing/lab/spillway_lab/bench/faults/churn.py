"""A client that keeps asking for, renewing, revoking and holding shunts, and keeps the ledger."""

import asyncio
import itertools
import json
import math
import random
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence, Set
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from time import monotonic, time
from typing import Any, TypeVar

from spillway.api.client import DEFAULT_URL, Client, Unreachable
from spillway.api.holds import HoldRequest, HoldView
from spillway.api.messages import Action, Code, Outcome, Refusal, Refused
from spillway_lab.bench.faults.ledger import MAX_HOSTS, Account, Confirmation
from spillway_lab.requirements import LabError

T = TypeVar("T")

# Short ones reach their deadlines during faults. Long ones keep any damage until it is judged.
_SHORT, LONG = (2.0, 7.0), 3000.0
_LONG_LIVED = 24
# The mean seconds between two steps, and those between two tries of one.
_PAUSE, _RETRY = 0.06, 0.25
_STEPS_AT_ONCE, _STREAM_WINDOW = 48, 128
_HOLD_SECONDS = 20.0


class Churn:
    """It runs in a thread of its own. Other threads read its books, and use `order`."""

    def __init__(self, token: str, operator_token: str, seed: int) -> None:
        self.accounts: dict[str, Account] = {}
        # Those that the random steps have opened, newest last.
        self.recent: deque[str] = deque(maxlen=150)
        # Confirmations that wait for a reading of the table. Their shunts are left alone.
        self.unchecked: dict[str, Confirmation] = {}
        # The ids that the judge has doubts about. A revoke or a renewal would hide the evidence.
        self.spared: Set[str] = frozenset()
        self.answers: Counter[str] = Counter()
        self.refusals: Counter[str] = Counter()
        # Called at once after each answer, except to `request_many`.
        self.on_answer: Callable[[Account], object] = lambda _account: None
        # How far the controller's clock was ahead when it last installed a shunt.
        self.clock_offset = 0.0
        self._tokens = token, operator_token
        self._chance = random.Random(seed)
        self._hosts = itertools.count()
        self._live: set[str] = set()
        self._orders: deque[Callable[[], Coroutine[Any, Any, None]]] = deque()

    async def run(self, stopped: Callable[[], bool]) -> None:
        self._api, self._operator = (Client(DEFAULT_URL, token) for token in self._tokens)
        async with self._api, self._operator:
            tasks = {asyncio.create_task(self._listen())}
            try:
                while not stopped():
                    while self._orders:
                        tasks.add(asyncio.create_task(self._orders.popleft()()))
                    if len(tasks) < _STEPS_AT_ONCE:
                        tasks.add(asyncio.create_task(self._step()))
                    await asyncio.sleep(self._chance.uniform(0, 2 * _PAUSE))
                    for task in [task for task in tasks if task.done()]:
                        tasks.remove(task)
                        task.result()
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)

    def order(self, work: Callable[[], Awaitable[T]]) -> Future[T]:
        """Have one of this class's coroutines run beside the random steps."""
        done: Future[T] = Future()

        async def perform() -> None:
            done.set_result(await work())

        self._orders.append(perform)
        return done

    def new_hosts(self, count: int) -> list[int]:
        hosts = list(itertools.islice(self._hosts, count))
        if hosts and hosts[-1] >= MAX_HOSTS:
            raise LabError(f"the benchmark has addresses for only {MAX_HOSTS} shunts")
        return hosts

    def lasting(self, ids: Iterable[str]) -> list[Account]:
        """The confirmed ones that will not end by themselves in the next minutes."""
        accounts, soon = (self.accounts[key] for key in ids), monotonic() + LONG / 2
        return [account for account in accounts if account.kept_until > soon and not account.busy]

    async def request(self, action: Action, lifetime: float) -> None:
        account = Account(self.new_hosts(1)[0], action)
        self.accounts[account.id] = account
        self._live.add(account.id)
        self.recent.append(account.id)
        ask = partial(self._api.request, account.id, account.request(lifetime))
        await self._extend(account.id, action.value, lifetime, ask)

    async def request_many(
        self, action: Action, hosts: Sequence[int], deadline: float, policy: str = ""
    ) -> list[str]:
        """Ask for shunts that share a deadline, and return their ids. No random step ends them."""
        accounts = [Account(host, action) for host in hosts]
        waiting, asked = deque(accounts), dict[str, tuple[float, float]]()
        self.accounts |= {account.id: account for account in accounts}
        while waiting:
            under_way = dict[str, Account]()
            try:
                async with self._api.stream() as stream:
                    while waiting or under_way:
                        while waiting and len(under_way) < _STREAM_WINDOW:
                            account, now = waiting.popleft(), monotonic()
                            lifetime = max(1.0, deadline - now)
                            under_way[account.id] = account
                            asked.setdefault(account.id, (lifetime, now))
                            shunt = account.request(lifetime, policy).model_dump(mode="json")
                            op = {"op": "request", "id": account.id, "shunt": shunt}
                            await stream.send_json(json.dumps(op).encode())
                        event = await stream.receive()
                        if isinstance(event, Outcome | Refused) and (key := event.id) in under_way:
                            assert key is not None
                            del under_way[key]
                            self._book(key, action.value, *asked[key], event, -math.inf)
            except Unreachable:
                # On a busy host a stream can miss its heartbeat. Asking again is safe.
                self.refusals["stream_lost"] += 1
                waiting.extend(under_way.values())
                await asyncio.sleep(_RETRY)
        return [account.id for account in accounts]

    async def renew(self, key: str, lifetime: float) -> None:
        await self._extend(key, "renewal", lifetime, partial(self._api.renew, key, lifetime))

    async def revoke(self, key: str) -> None:
        await self._end([key], "revoke", partial(self._api.revoke, key))

    async def hold(self, target: str, ids: Sequence[str]) -> None:
        name, request = f"hold-{ids[0]}", HoldRequest(target=target, duration=_HOLD_SECONDS)

        async def place_or_look() -> HoldView:
            # Placing it again would have the controller search all of its shunts again.
            placed = {hold.id: hold for hold in (await self._operator.holds()).holds}
            return placed.get(name) or await self._operator.hold(name, request)

        await self._end(ids, "hold", place_or_look)

    async def end_one(self, step: str) -> None:
        """End a bypass that would have lasted, by a "revoke" or a "hold"."""
        free = [a for a in self.lasting(self._free()) if a.action is Action.BYPASS]
        if free and step == "hold":
            await self.hold(free[0].remote, [free[0].id])
        elif free:
            await self.revoke(free[0].id)

    async def follow_up(self, ids: Iterable[str]) -> None:
        """Strike off the bypasses that the controller says it has had to end."""
        for key in ids:
            with suppress(Unreachable, Refusal):
                ended = (await self._api.get(key)).status == "ended"
                if ended and (account := self.accounts[key]).kept_until > monotonic():
                    self.answers["gave_way"] += 1
                    self.accounts[key] = account.ended()

    def _free(self) -> list[str]:
        now = monotonic()
        live = (self.accounts[key] for key in self._live)
        self._live = {account.id for account in live if account.busy or account.kept_until > now}
        free = self._live - self.spared - self.unchecked.copy().keys()
        return sorted(key for key in free if not self.accounts[key].busy)

    async def _step(self) -> None:
        chance, free = self._chance, self._free()
        lasting = [account.id for account in self.lasting(free)]
        timed = [key for key in free if self.accounts[key].kept_until < math.inf]
        draw = chance.random()
        if draw < 0.05:
            await self.end_one("hold")
        elif len(lasting) > _LONG_LIVED:
            await self.revoke(chance.choice(lasting))
        elif draw < 0.15 and free:
            await self.revoke(chance.choice(free))
        elif draw < 0.35 and timed:
            key = chance.choice(timed)
            lifetime = max(0, self.accounts[key].ends_by - monotonic()) + chance.uniform(*_SHORT)
            await self.renew(key, lifetime)
        else:
            action = chance.choice([Action.BYPASS, Action.BYPASS, Action.BLOCK])
            longest = LONG if action is Action.BYPASS else chance.choice([LONG, math.inf])
            await self.request(action, chance.choice([chance.uniform(*_SHORT), longest]))

    async def _extend(
        self, key: str, step: str, lifetime: float, ask: Callable[[], Awaitable[Outcome]]
    ) -> None:
        limit = self.accounts[key].limit if step == "renewal" else -math.inf
        self.accounts[key], sent = self.accounts[key].renewing(), monotonic()
        try:
            self._book(key, step, lifetime, sent, await ask(), limit)
            self.on_answer(self.accounts[key])
        except Refusal as refusal:
            self._book(key, step, lifetime, sent, refusal, limit)
        except Unreachable:
            # It may have been granted. Asking again would move the deadline that it is judged by.
            self.accounts[key] = self.accounts[key].unanswered(max(limit, monotonic() + lifetime))
            await self.revoke(key)

    def _book(
        self,
        key: str,
        step: str,
        lifetime: float,
        sent: float,
        answer: Outcome | Refusal | Refused,
        limit: float,
    ) -> None:
        """`limit` is the account's from before the question."""
        account, now = self.accounts[key], monotonic()
        if isinstance(answer, Outcome) and answer.status == "installed":
            self.accounts[key] = account.granted(lifetime, sent, now)
            if answer.confirmed:
                self._note(key, Confirmation(step, sent, now))
            if answer.shunt and step != "renewal":
                self.clock_offset = answer.shunt.installed_at - time()
            return
        if not isinstance(answer, Outcome):
            self.refusals["store" if "store" in answer.reason else answer.code] += 1
        # If it has ended too soon, the books still have it, and the judge finds that.
        self.accounts[key] = account.refused(max(limit, now + lifetime))

    async def _end(
        self, ids: Sequence[str], step: str, ask: Callable[[], Awaitable[Outcome | HoldView]]
    ) -> None:
        """Ask until the end is confirmed."""
        self.accounts |= {key: self.accounts[key].ending() for key in ids}
        while True:
            sent = monotonic()
            try:
                answer = await ask()
            except Refusal as refusal:
                if refusal.code != Code.UNAVAILABLE:
                    raise LabError(f"the {step} of {ids[0]} was refused: {refusal}") from None
            except Unreachable:
                pass
            else:
                self.accounts |= {key: self.accounts[key].ended() for key in ids}
                if answer.confirmed:
                    break
                self.refusals["unconfirmed"] += 1
            await asyncio.sleep(_RETRY)
        said = Confirmation(step, sent, monotonic())
        for key in ids:
            self._note(key, said)
        self.on_answer(self.accounts[ids[-1]])

    async def _listen(self) -> None:
        """The controller also confirms the ends that no one asked for, such as at a deadline."""
        while True:
            with suppress(Unreachable):
                async with self._api.stream() as stream:
                    while True:
                        event, now = await stream.receive(), monotonic()
                        if isinstance(event, Outcome) and event.confirmed and not event.revoked_by:
                            self._note(event.id, Confirmation("end", now, now))
            await asyncio.sleep(_RETRY)

    def _note(self, key: str, said: Confirmation) -> None:
        if said.is_end:
            self.accounts[key] = self.accounts[key].gone(said.answered)
        self.answers[said.step] += 1
        self.unchecked[key] = said
