"""A client that requests, renews, revokes and holds shunts at random, and records the answers."""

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
from spillway_lab.bench.faults.expectations import MAX_HOSTS, Confirmation, Expectation
from spillway_lab.requirements import LabError

T = TypeVar("T")

# Short shunts reach their deadlines during faults. Long ones keep any damage until it is checked.
_SHORT, LONG = (2.0, 7.0), 3000.0
_LONG_LIVED = 24
# These are the mean seconds between two steps, and between two tries of one step.
_PAUSE, _RETRY = 0.06, 0.25
_STEPS_AT_ONCE, _STREAM_WINDOW = 48, 128
_HOLD_SECONDS = 20.0


class Churn:
    """The client runs in a thread of its own. Other threads read its fields, and call `submit`."""

    def __init__(self, token: str, operator_token: str, seed: int) -> None:
        self.expectations: dict[str, Expectation] = {}
        # These are the shunts that the random steps have requested, newest last.
        self.recent: deque[str] = deque(maxlen=150)
        # These confirmations wait for a reading of the table. Their shunts are left alone.
        self.unchecked: dict[str, Confirmation] = {}
        # The checks suspect these shunts, so they are left alone. A revoke or a renewal would hide
        # the evidence.
        self.suspended: Set[str] = frozenset()
        self.answers: Counter[str] = Counter()
        self.refusals: Counter[str] = Counter()
        # This is called at once after each answer, except for those to `request_many`.
        self.on_answer: Callable[[Expectation], object] = lambda _account: None
        # This is how far the controller's clock was ahead when it last installed a shunt.
        self.clock_offset = 0.0
        self._tokens = token, operator_token
        self._random = random.Random(seed)
        self._hosts = itertools.count()
        self._live: set[str] = set()
        self._submitted: deque[Callable[[], Coroutine[Any, Any, None]]] = deque()

    async def run(self, stopped: Callable[[], bool]) -> None:
        self._api, self._operator = (Client(DEFAULT_URL, token) for token in self._tokens)
        async with self._api, self._operator:
            tasks = {asyncio.create_task(self._listen())}
            try:
                while not stopped():
                    while self._submitted:
                        tasks.add(asyncio.create_task(self._submitted.popleft()()))
                    if len(tasks) < _STEPS_AT_ONCE:
                        tasks.add(asyncio.create_task(self._step()))
                    await asyncio.sleep(self._random.uniform(0, 2 * _PAUSE))
                    for task in [task for task in tasks if task.done()]:
                        tasks.remove(task)
                        task.result()
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)

    def submit(self, work: Callable[[], Awaitable[T]]) -> Future[T]:
        """Run one of this class's coroutines in the client's thread, beside the random steps."""
        done: Future[T] = Future()

        async def perform() -> None:
            done.set_result(await work())

        self._submitted.append(perform)
        return done

    def new_hosts(self, count: int) -> list[int]:
        hosts = list(itertools.islice(self._hosts, count))
        if hosts and hosts[-1] >= MAX_HOSTS:
            raise LabError(f"the benchmark has addresses for only {MAX_HOSTS} shunts")
        return hosts

    def lasting(self, ids: Iterable[str]) -> list[Expectation]:
        """Return those of the shunts that are confirmed and will not expire in the next minutes."""
        expectations, soon = (self.expectations[key] for key in ids), monotonic() + LONG / 2
        return [
            expected
            for expected in expectations
            if expected.kept_until > soon and not expected.busy
        ]

    async def request(self, action: Action, lifetime: float) -> None:
        expected = Expectation(self.new_hosts(1)[0], action)
        self.expectations[expected.id] = expected
        self._live.add(expected.id)
        self.recent.append(expected.id)
        ask = partial(self._api.request, expected.id, expected.request(lifetime))
        await self._extend(expected.id, action.value, lifetime, ask)

    async def request_many(
        self, action: Action, hosts: Sequence[int], deadline: float, policy: str = ""
    ) -> list[str]:
        """Ask for shunts that share a deadline, and return their ids. No random step ends them."""
        expectations = [Expectation(host, action) for host in hosts]
        waiting, asked = deque(expectations), dict[str, tuple[float, float]]()
        self.expectations |= {expected.id: expected for expected in expectations}
        while waiting:
            under_way = dict[str, Expectation]()
            try:
                async with self._api.stream() as stream:
                    while waiting or under_way:
                        while waiting and len(under_way) < _STREAM_WINDOW:
                            expected, now = waiting.popleft(), monotonic()
                            lifetime = max(1.0, deadline - now)
                            under_way[expected.id] = expected
                            asked.setdefault(expected.id, (lifetime, now))
                            shunt = expected.request(lifetime, policy).model_dump(mode="json")
                            op = {"op": "request", "id": expected.id, "shunt": shunt}
                            await stream.send_json(json.dumps(op).encode())
                        event = await stream.receive()
                        if isinstance(event, Outcome | Refused) and (key := event.id) in under_way:
                            assert key is not None
                            del under_way[key]
                            self._record_answer(key, action.value, *asked[key], event, -math.inf)
            except Unreachable:
                # On a busy host a stream can miss its heartbeat. Asking again is safe.
                self.refusals["stream_lost"] += 1
                waiting.extend(under_way.values())
                await asyncio.sleep(_RETRY)
        return [expected.id for expected in expectations]

    async def renew(self, key: str, lifetime: float) -> None:
        await self._extend(key, "renewal", lifetime, partial(self._api.renew, key, lifetime))

    async def revoke(self, key: str) -> None:
        await self._end([key], "revoke", partial(self._api.revoke, key))

    async def hold(self, target: str, ids: Sequence[str]) -> None:
        name, request = f"hold-{ids[0]}", HoldRequest(target=target, duration=_HOLD_SECONDS)

        async def place_or_look() -> HoldView:
            # Look for the hold first, since placing it again makes the controller search every
            # shunt.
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
        """Record the end of each of these bypasses that the controller says it has had to end."""
        for key in ids:
            with suppress(Unreachable, Refusal):
                ended = (await self._api.get(key)).status == "ended"
                if ended and (expected := self.expectations[key]).kept_until > monotonic():
                    self.answers["gave_way"] += 1
                    self.expectations[key] = expected.ended()

    def _free(self) -> list[str]:
        now = monotonic()
        live = (self.expectations[key] for key in self._live)
        self._live = {
            expected.id for expected in live if expected.busy or expected.kept_until > now
        }
        free = self._live - self.suspended - self.unchecked.copy().keys()
        return sorted(key for key in free if not self.expectations[key].busy)

    async def _step(self) -> None:
        rng, free = self._random, self._free()
        lasting = [expected.id for expected in self.lasting(free)]
        timed = [key for key in free if self.expectations[key].kept_until < math.inf]
        draw = rng.random()
        if draw < 0.05:
            await self.end_one("hold")
        elif len(lasting) > _LONG_LIVED:
            await self.revoke(rng.choice(lasting))
        elif draw < 0.15 and free:
            await self.revoke(rng.choice(free))
        elif draw < 0.35 and timed:
            key = rng.choice(timed)
            lifetime = max(0, self.expectations[key].ends_by - monotonic()) + rng.uniform(*_SHORT)
            await self.renew(key, lifetime)
        else:
            action = rng.choice([Action.BYPASS, Action.BYPASS, Action.BLOCK])
            longest = LONG if action is Action.BYPASS else rng.choice([LONG, math.inf])
            await self.request(action, rng.choice([rng.uniform(*_SHORT), longest]))

    async def _extend(
        self, key: str, step: str, lifetime: float, ask: Callable[[], Awaitable[Outcome]]
    ) -> None:
        limit = self.expectations[key].limit if step == "renewal" else -math.inf
        self.expectations[key], sent = self.expectations[key].renewing(), monotonic()
        try:
            self._record_answer(key, step, lifetime, sent, await ask(), limit)
            self.on_answer(self.expectations[key])
        except Refusal as refusal:
            self._record_answer(key, step, lifetime, sent, refusal, limit)
        except Unreachable:
            # The request may have been granted. Asking again would move the deadline that the
            # checks use, so revoke it instead.
            self.expectations[key] = self.expectations[key].unanswered(
                max(limit, monotonic() + lifetime)
            )
            await self.revoke(key)

    def _record_answer(
        self,
        key: str,
        step: str,
        lifetime: float,
        sent: float,
        answer: Outcome | Refusal | Refused,
        limit: float,
    ) -> None:
        """Update a shunt's expectation from an answer. `limit` is its limit before the request."""
        expected, now = self.expectations[key], monotonic()
        if isinstance(answer, Outcome) and answer.status == "installed":
            self.expectations[key] = expected.granted(lifetime, sent, now)
            if answer.confirmed:
                self._record_confirmation(key, Confirmation(step, sent, now))
            if answer.shunt and step != "renewal":
                self.clock_offset = answer.shunt.installed_at - time()
            return
        if not isinstance(answer, Outcome):
            self.refusals["store" if "store" in answer.reason else answer.code] += 1
        # If the shunt has ended too soon, it is still expected, so the checks will find that.
        self.expectations[key] = expected.refused(max(limit, now + lifetime))

    async def _end(
        self, ids: Sequence[str], step: str, ask: Callable[[], Awaitable[Outcome | HoldView]]
    ) -> None:
        """Repeat a revoke or a hold until the controller confirms the end."""
        self.expectations |= {key: self.expectations[key].ending() for key in ids}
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
                self.expectations |= {key: self.expectations[key].ended() for key in ids}
                if answer.confirmed:
                    break
                self.refusals["unconfirmed"] += 1
            await asyncio.sleep(_RETRY)
        confirmation = Confirmation(step, sent, monotonic())
        for key in ids:
            self._record_confirmation(key, confirmation)
        self.on_answer(self.expectations[ids[-1]])

    async def _listen(self) -> None:
        """Record the ends that the controller confirms unasked, such as those at a deadline."""
        while True:
            with suppress(Unreachable):
                async with self._api.stream() as stream:
                    while True:
                        event, now = await stream.receive(), monotonic()
                        if isinstance(event, Outcome) and event.confirmed and not event.revoked_by:
                            self._record_confirmation(event.id, Confirmation("end", now, now))
            await asyncio.sleep(_RETRY)

    def _record_confirmation(self, key: str, confirmation: Confirmation) -> None:
        if confirmation.is_end:
            self.expectations[key] = self.expectations[key].gone(confirmation.answered)
        self.answers[confirmation.step] += 1
        self.unchecked[key] = confirmation
