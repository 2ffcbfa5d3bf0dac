"""`FirewallHandback`: has a domain's firewalls ready for connections that leave a bypass."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from time import monotonic

from spillway.api.firewall import (
    Bypass,
    Event,
    Keep,
    Return,
    StandingMatch,
    Synchronised,
    digest_of,
)
from spillway.api.messages import Action, Flow
from spillway.model.shunt import ActiveShunt
from spillway.model.topology import DomainConfig

# An agent gets the returns that it has not answered again when it next connects. TCP goes on
# retrying for about a quarter of an hour, so a stalled connection can still be saved.
MAX_UNANSWERED = 4096
_RESEND_FOR = 900.0
_PAGE = 500

# Returns the agents of the firewalls that a flow crosses. For None, it returns all in service.
Serving = Callable[[Flow | None], Collection[str]]
# Each agent's answer, or None for an agent that is not waited for.
_Answers = dict[str, asyncio.Future[None] | None]

_STALLS = "connections do not survive a return to this firewall"


@dataclass
class _Agent:
    send: Callable[[Event], None] | None = None
    # Whether it has failed to answer in time. No revoke waits for it until it answers again.
    lagging: bool = False
    unanswered: dict[str, tuple[Return, float]] = field(default_factory=dict)
    awaited: dict[str, asyncio.Future[None]] = field(default_factory=dict)

    def send_return(self, event: Return) -> None:
        self.unanswered[event.key] = event, monotonic()
        if len(self.unanswered) > MAX_UNANSWERED:
            del self.unanswered[next(iter(self.unanswered))]
        if self.send is not None:
            self.send(event)


class FirewallHandback:
    """Tells the agents which connections are bypassed, and when they are about to return."""

    def __init__(self, domain: DomainConfig, agents: Collection[str], serving: Serving) -> None:
        self._serving = serving
        self._agents: dict[str, _Agent] = {}
        # Each bypass by its key, with the deadline that the agents were last told.
        self._bypasses: dict[str, tuple[ActiveShunt, float | None]] = {}
        # The agents keep these even while a hold suspends them, since a release takes their
        # connections away again. So no hold has to wait for an agent.
        self._standing: dict[str, Bypass] = {}
        # The standing bypasses that a reload has removed, until the switch is reconciled.
        self._retiring: dict[str, Bypass] = {}
        self.reconfigure(domain, agents)

    def reconfigure(self, domain: DomainConfig, agents: Collection[str]) -> None:
        """Take up a config. The agents that stay remain connected, and are told what is new."""
        self._domain = domain
        self._agents = {name: self._agents.get(name) or _Agent() for name in agents}
        before = self._retiring | self._standing
        self._standing = {bypass.key: bypass for bypass in _standing_bypasses(domain)}
        self._retiring = {key: each for key, each in before.items() if key not in self._standing}
        for key in self._standing.keys() - before.keys():
            self._announce(self._standing[key])

    def reconciled(self) -> None:
        """Return the connections of the standing bypasses that the switch no longer has."""
        for bypass in self._retiring.values():
            for agent in self._agents.values():
                agent.send_return(Return(key=bypass.key, match=bypass.match))
        self._retiring.clear()

    def agents(self) -> dict[str, bool]:
        """Return whether each agent is connected."""
        return {name: agent.send is not None for name, agent in self._agents.items()}

    def warning(self, *, unseen: bool = False) -> str | None:
        """Return why connections may stall on return. `unseen` ones opened past the firewall."""
        domain = self._domain
        if not domain.firewalls or domain.survives_return:
            return None
        if domain.survives_return is False:
            return _STALLS
        if unseen:
            return "with allow_syn, the firewall has no entry for them"
        if not self._agents:
            return "the firewall has no agent, and a strict one stalls connections that return"
        return _unready([name for name in self._serving(None) if self._agents[name].send is None])

    def join(self, name: str, send: Callable[[Event], None]) -> None:
        agent = self._agents[name]
        agent.send, agent.lagging = send, False
        bypasses = [*self._standing.values(), *self._retiring.values()]
        bypasses += (_bypass(active) for active, _ in self._bypasses.values())
        for start in range(0, len(bypasses), _PAGE):
            send(Keep(bypasses=bypasses[start : start + _PAGE]))
        send(Synchronised())
        for event, at in list(agent.unanswered.values()):
            if monotonic() - at < _RESEND_FOR:
                send(event)
            else:
                del agent.unanswered[event.key]

    def leave(self, name: str) -> None:
        if name in self._agents:
            self._agents[name].send = None

    def answered(self, name: str, key: str) -> None:
        if agent := self._agents.get(name):
            agent.lagging = False
            agent.unanswered.pop(key, None)
            if future := agent.awaited.pop(key, None):
                future.set_result(None)

    def keep(self, active: ActiveShunt) -> None:
        """Tell the agents of a bypass that is new or has a new deadline, without waiting."""
        if self._agents and active.shunt.action is Action.BYPASS:
            key, told = str(active.key), (active, active.deadline)
            if self._bypasses.get(key) != told:
                self._bypasses[key] = told
                self._announce(_bypass(active))

    async def prepare(self, *actives: ActiveShunt) -> list[str]:
        """Make the firewalls ready for these to end. Return each one's warning, if any."""
        told = {
            active: self._send_returns(active)
            for active in actives
            if active.shunt.action is Action.BYPASS
        }
        owed: defaultdict[str, set[asyncio.Future[None]]] = defaultdict(set)
        for answers in told.values():
            for name, answer in answers.items():
                if answer is not None:
                    owed[name].add(answer)
        try:
            await self._await_answers(list(owed.values()))
        finally:
            for active, each in told.items():
                # A reload may have removed an agent meanwhile.
                for name in each.keys() & self._agents.keys():
                    if self._agents[name].awaited.pop(str(active.key), None):
                        self._agents[name].lagging = True
        return [self._warning_of(told[active]) if active in told else "" for active in actives]

    def _announce(self, bypass: Bypass) -> None:
        event = Keep(bypasses=[bypass])
        for agent in self._agents.values():
            # A request that was refused may be made again under its id.
            agent.unanswered.pop(bypass.key, None)
            if agent.send is not None:
                agent.send(event)

    def _send_returns(self, active: ActiveShunt) -> _Answers:
        key, match = str(active.key), _flow(active)
        self._bypasses.pop(key, None)
        event = Return(key=key, match=match)
        answers: _Answers = dict.fromkeys(self._serving(match))
        for name, agent in self._agents.items():
            agent.send_return(event)
            if agent.send is not None and name in answers and not agent.lagging:
                answers[name] = agent.awaited[key] = asyncio.get_running_loop().create_future()
        return answers

    async def _await_answers(self, owed: list[set[asyncio.Future[None]]]) -> None:
        """Wait for each agent for as long as it goes on answering, which it does one at a time."""
        while owed:
            got, _ = await asyncio.wait(set().union(*owed), timeout=self._domain.return_wait)
            owed = [each - got for each in owed if each & got and each - got]

    def _warning_of(self, answers: _Answers) -> str:
        if self._domain.survives_return is not None:
            return "" if self._domain.survives_return else _STALLS
        return _unready([name for name, got in answers.items() if not (got and got.done())]) or ""


def _flow(active: ActiveShunt) -> Flow:
    """Return the match for an agent. Conntrack has no VLANs, and older agents refuse the field."""
    match = active.shunt.request.match
    assert isinstance(match, Flow)
    return match.on_any_vlan()


def _bypass(active: ActiveShunt) -> Bypass:
    assert active.deadline is not None
    left = active.deadline - monotonic()
    return Bypass(key=str(active.key), match=_flow(active), seconds_left=left)


def _standing_bypasses(domain: DomainConfig) -> Iterator[Bypass]:
    for bypass in () if domain.observe_only else domain.standing_bypasses.values():
        match = StandingMatch(
            host=bypass.host,
            proto=bypass.proto,
            ports=tuple((ports[0], ports[-1]) for ports in bypass.ranges),
            side=bypass.side,
            except_peers=tuple(domain.never_bypass),
        )
        yield Bypass(key=digest_of(match.model_dump_json()), match=match, seconds_left=None)


def _unready(agents: list[str]) -> str | None:
    if not agents:
        return None
    return (
        f"firewall agent {', '.join(agents)} does not answer, so connections that return may stall"
    )
