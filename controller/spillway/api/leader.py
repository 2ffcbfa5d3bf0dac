"""`LeaderSearch`: finds the leader among a site's controllers, and never returns to an old one."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from time import monotonic

from spillway.api.standby import Candidacy, Health

# A search goes on this long while a standby answers, since an election may be under way.
SEARCH_TIMEOUT = 6.0
_SEARCH_INTERVAL = 0.05
# A controller that takes longer than this to say its role counts as away.
ANSWER_TIMEOUT = 2.0
# While the leader is in use, the others are asked this often whether one has taken over.
WATCH_INTERVAL = 0.5
_SEE_STATUS = "; see `spillway status`"
_ALONE = Candidacy(leads=True, generation=0, has_lease=True)


class Unreachable(Exception):
    """No controller answered. The request may or may not have taken effect; a retry is safe."""


class NoLeader(Unreachable):
    def __init__(self, message: str, standbys: list[str]) -> None:
        super().__init__(message)
        self.standbys = standbys


class LeaderSearch:
    def __init__(self, urls: Sequence[str], health: Callable[[str], Awaitable[Health]]) -> None:
        """`health` asks the controller at a URL, or raises `Unreachable`."""
        self._urls, self._health = urls, health
        self._leader: str | None = None
        # The number of the last leader that was used. A lower one needs etcd to vouch for it.
        self._generation = 0
        self._searching = asyncio.Lock()
        self._failure: NoLeader | None = None

    async def find(self) -> str:
        """Return the leader's URL, or raise `NoLeader`."""
        failure = self._failure
        # Calls that wait together share one search, and its failure too.
        async with self._searching:
            if self._leader is None:
                if self._failure is not None and self._failure is not failure:
                    raise self._failure
                try:
                    self._leader, self._generation = await self._search()
                except NoLeader as error:
                    self._failure = error
                    raise
            return self._leader

    def forget(self, url: str) -> None:
        if self._leader == url:
            self._leader = None

    async def replaced(self, url: str) -> None:
        """Wait until another controller has been elected. A paused one would keep its sockets."""
        generation = self._generation

        async def watch(other: str) -> None:
            while True:
                await asyncio.sleep(WATCH_INTERVAL)
                role = await self._ask(other)
                if isinstance(role, Candidacy) and role.has_lease and role.generation > generation:
                    return

        watches = [asyncio.create_task(watch(other)) for other in self._urls if other != url]
        try:
            never = asyncio.get_running_loop().create_future()
            await asyncio.wait([*watches, never], return_when=asyncio.FIRST_COMPLETED)
        finally:
            for each in watches:
                each.cancel()
        self.forget(url)

    async def _search(self) -> tuple[str, int]:
        """Ask each controller again and again, so that one that hangs delays no other."""
        answers: dict[str, Candidacy | str] = {}
        heard, deadline = asyncio.Event(), monotonic() + SEARCH_TIMEOUT

        async def keep_asking(url: str) -> None:
            while True:
                answers[url] = await self._ask(url)
                heard.set()
                await asyncio.sleep(_SEARCH_INTERVAL)

        asking = [asyncio.create_task(keep_asking(url)) for url in self._urls]
        try:
            while True:
                await heard.wait()
                heard.clear()
                roles = {u: role for u, role in answers.items() if isinstance(role, Candidacy)}
                have_all = len(answers) == len(self._urls)
                if leaders := [(r.generation, u) for u, r in roles.items() if r.has_lease] or [
                    (role.generation, url)
                    for url, role in roles.items()
                    if have_all and role.leads and role.generation >= self._generation
                ]:
                    return max(leaders)[::-1]
                if have_all and (not roles or monotonic() > deadline):
                    said = "; ".join(_describe(url, answers[url]) for url in self._urls)
                    raise NoLeader(
                        f"no leader was found: {said}{_SEE_STATUS * bool(roles)}", list(roles)
                    )
        finally:
            for each in asking:
                each.cancel()

    async def _ask(self, url: str) -> Candidacy | str:
        """Return a controller's role, or why it did not tell it."""
        try:
            async with asyncio.timeout(ANSWER_TIMEOUT):
                return (await self._health(url)).election or _ALONE
        except Unreachable as error:
            return str(error)
        except TimeoutError:
            return f"no controller at {url}: timed out"


def _describe(url: str, answer: Candidacy | str) -> str:
    if isinstance(answer, str):
        return answer
    return f"{url} {'has been replaced' if answer.leads else 'stands by'}"
