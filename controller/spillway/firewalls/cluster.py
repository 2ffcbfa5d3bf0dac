"""`ClusterManager`: chooses a cluster's active members, and tells the switch and the agents."""

import asyncio
import logging
import secrets
from collections.abc import Callable, Collection, Mapping
from time import monotonic

from spillway.api import firewall
from spillway.api.messages import Code, Flow, Refusal
from spillway.api.status import ClusterStatus, MemberStatus
from spillway.firewalls.catch_up import CatchUp
from spillway.firewalls.demand import Demand
from spillway.firewalls.membership import Membership, State
from spillway.firewalls.replication import Fault, Replication
from spillway.interfaces.steering import Steering
from spillway.interfaces.store import ClusterRecord, StateStore
from spillway.model import slots as seating
from spillway.model.shunt import ends_of
from spillway.model.slots import slot_of
from spillway.model.topology import DomainConfig

log = logging.getLogger(__name__)

# How long an operator's change waits for proof that replication works, and how often it looks.
_PROOF_WAIT, _PROOF_POLL = 3.0, 0.02


class ClusterManager:
    def __init__(
        self,
        name: str,
        config: DomainConfig,
        steering: Steering,
        store: StateStore,
        ruleset: str | None,
        stored: ClusterRecord | None,
    ) -> None:
        self.name = name
        self.agents: dict[str, Callable[[firewall.Event], None]] = {}
        self._steering = steering
        self._store = store
        self._catch_up = CatchUp(self.agents, self._region)
        self._secret = secrets.token_hex(32)
        self._operator_lock = asyncio.Lock()
        # Whether the switch confirms the latest change of the slots.
        self._confirmation: asyncio.Future[bool] | None = None
        self._configure(config, ruleset, stored)
        self._forget_members(stored.drained if stored else ())

    def reconfigure(self, config: DomainConfig, ruleset: str | None) -> None:
        """Take up a reloaded config. The agents that stay get the new ruleset and settings."""
        before, record = self.config, self._record()
        self._configure(config, ruleset, record)
        if self.config != before:
            self._forget_members(record.drained)
        if self._record() != record:
            self._store.save_domain(self._record())
        self._catch_up.start_over()
        for name, send in list(self.agents.items()):
            if name in self.config.members:
                self.join(name, send)
            else:
                self.leave(name)

    def _configure(
        self, domain: DomainConfig, ruleset: str | None, record: ClusterRecord | None
    ) -> None:
        assert domain.cluster is not None
        self.domain, self.config, self.ruleset = domain, domain.cluster, ruleset
        # What the agents' settings were last made from.
        self._ordered: tuple[object, ...] = ()
        self.seating, self.wanted = seating.SlotAssignment(), self.config.actives
        if record:
            self.seating = seating.carry_over(record.slots, record.members, domain)
            if record.resized and record.resized[1] == self.config.actives:
                self.wanted = min(record.resized[0], len(self.config.members))
        self._steering.set_slots(self.seating)

    def _forget_members(self, drained: Collection[str]) -> None:
        """Start to learn the members' health and traffic afresh."""
        self.membership = Membership(self.config, self.seated, monotonic())
        self.membership.drained = self.config.members.keys() & drained
        self._rates: dict[str, float] = {}
        self._demand = Demand(self.config)

    @property
    def seated(self) -> list[str]:
        return list(self.seating.members.values())

    def serving(self, flow: Flow | None) -> list[str]:
        """The member that a flow crosses, if any. With None, all that any flow does."""
        if flow is None:
            return self.seated
        member = self.seating.member_for(slot_of(self.domain, ends_of(flow, self.domain)[0].host))
        return [member] if member else []

    def replication(self) -> Replication:
        now, membership = monotonic(), self.membership
        usable = membership.usable(self.seated, now)
        heard = [n for n in usable if n in self.agents and not membership.is_silent(n, now)]
        return Replication(self.config, membership, heard)

    def cut_off(self, after: Mapping[str, int] | None = None) -> list[str]:
        """The active members whose connections the others may lack.

        `after` has, by member, the number of a probe that a later one must have followed.
        """
        replication, after = self.replication(), after or {}
        beats = {
            name: self.membership.beat_of(name)
            for name in self.seated
            if self.agents.keys() > {name}
        }
        return [
            name
            for name, beat in beats.items()
            if beat
            and (
                not (beat.hears_peers and beat.synced)
                or replication.faults(name, after.get(name, 0))
            )
        ]

    async def run(self) -> None:
        while True:
            await asyncio.sleep(self.config.heartbeat / 2)
            self.review()
            self.read_rates()

    def read_rates(self) -> None:
        self._rates |= self._steering.member_rates()
        if self._rates.keys() >= set(self.seated):
            self._demand.observe([self._rates[name] for name in self.seated], monotonic())

    def activate_without_heartbeats(self) -> None:
        """Give an empty cluster active members, for a boot file. Nothing is stored.

        Otherwise the switch would drop everything, or skip the firewall, until a controller came.
        """
        if not self.seated:
            members = list(self.config.members)
            usable = [name for name in members if name not in self.membership.drained] or members
            self.seating = seating.reseat(self.seating, usable, self.wanted, self.domain)
            self._steering.set_slots(self.seating)

    def ports_changed(self) -> None:
        self.membership.see_ports(self._steering.port_is_up, monotonic())
        self.review()

    def join(self, name: str, send: Callable[[firewall.Event], None]) -> None:
        self.agents[name] = send
        self._catch_up.lost(name)
        if self.ruleset is not None:
            send(firewall.Ruleset(text=self.ruleset))
        send(self._orders(name, self.membership.usable(self.seated, monotonic())))

    def leave(self, name: str) -> None:
        self.agents.pop(name, None)
        self._catch_up.lost(name)

    def hear(self, name: str, op: firewall.BeatOp | firewall.ResentOp) -> None:
        if isinstance(op, firewall.ResentOp):
            self._catch_up.resent(name, op, monotonic())
        else:
            now = monotonic()
            current = op.synced and self._can_catch_up(name, op, now)
            self.membership.hear(name, op, now, seated=name in self.seated, current=current)

    async def drain(self, member: str, actor: str, *, drained: bool) -> bool:
        if member not in self.config.members:
            known = ", ".join(self.config.members)
            raise Refusal(Code.NOT_FOUND, f"there is no member {member}; {self.name} has {known}")
        probes = await self._test_replication()

        def check() -> None:
            if drained and self.membership.usable(self.seated, monotonic()) == [member]:
                raise Refusal(Code.CONFLICT, f"no other member is ready to take over from {member}")
            if drained and member in self.seated:
                _check_can_move(self.cut_off(probes))

        async with self._operator_lock:
            names = self.membership.drained - {member} | ({member} if drained else set())
            event = "drained" if drained else "restored"
            await self._operate(names, self.wanted, check, actor, event, f"member {member}")
        return await self._is_confirmed()

    async def resize(self, active: int | None, actor: str) -> bool:
        active = active or self.config.actives
        if active > (most := min(len(self.config.members), len(self.domain.slots))):
            raise Refusal(
                Code.INVALID, f"active: the config has members and slots for at most {most}"
            )
        probes = await self._test_replication()

        def check() -> None:
            if active < len(self.seated):
                _check_can_move(self.cut_off(probes))

        async with self._operator_lock:
            what = f"to {active} active members the cluster"
            await self._operate(self.membership.drained, active, check, actor, "resized", what)
        return await self._is_confirmed()

    async def _operate(
        self,
        drained: set[str],
        wanted: int,
        check: Callable[[], None],
        actor: str,
        event: str,
        what: str,
    ) -> None:
        """Store an operator's change and then make it, unless `check` raises `Refusal`.

        A member may fail while the store writes. So the check is made again afterwards, and the
        record is stored again, since the failover's record lacks the operator's change.
        """
        check()
        change = {"drained": sorted(drained), "resized": (wanted, self.config.actives)}
        record = self._record().model_copy(update=change)
        await self._store.change_domain(record, actor, event, what)
        try:
            check()
            self.membership.drained, self.wanted = drained, wanted
            if self._confirmation and self._confirmation.done():
                self._confirmation = None
            self.review()
        finally:
            await self._store.save_domain(self._record())

    async def _is_confirmed(self) -> bool:
        confirmed = self._confirmation is None or await asyncio.shield(self._confirmation)
        return confirmed and self._steering.ready

    def review(self) -> None:
        """Nothing changes while the switch is away, since it would go on as before."""
        if not self._steering.steerable:
            return
        now = monotonic()
        usable = self.membership.usable(self.seated, now)
        # A new seat would take slots whose state may not have left their member.
        wanted = min(self.wanted, len(self.seated)) if self.cut_off() else self.wanted
        after = seating.reseat(self.seating, usable, wanted, self.domain)
        if after != self.seating:
            self._change(after, now)
        if (ordered := (after, sorted(usable), self._steering.capabilities.ipv6)) != self._ordered:
            self._ordered = ordered
            for name, send in self.agents.items():
                send(self._orders(name, usable))
        self._bring_up_to_date(now)

    async def _test_replication(self) -> dict[str, int]:
        """Wait a while for probes that are sent from now on. Return the `after` for `cut_off`."""
        # The next may have gone already, and not been reported.
        after = {name: sent + 1 for name, sent in self.replication().sent().items()}
        for _ in range(round(_PROOF_WAIT / _PROOF_POLL)):
            if not self.cut_off(after):
                break
            await asyncio.sleep(_PROOF_POLL)
        return after

    def _change(self, after: seating.SlotAssignment, now: float) -> None:
        before, self.seating = self.seated, after
        self._confirmation = asyncio.ensure_future(self._steering.set_slots(after))
        self._store.save_domain(self._record())
        self._catch_up.start_over()
        for name in before:
            if name not in self.seated:
                self.membership.unseat(name)
                state = self.membership.state(name, False, now)
                log.warning(
                    "domain %s: member %s has left its seat, and is %s", self.name, name, state
                )
        if self.seated:
            log.info("domain %s: the active members are %s", self.name, ", ".join(self.seated))
        else:
            log.error(
                "domain %s: no member is left; failing %s", self.name, self.config.when_all_fail
            )

    def _sources(self, now: float) -> set[str]:
        """A member that has only lost the controller still has state that no other may have."""
        silent = self.membership.is_silent
        return {n for n in self.seated if not silent(n, now) or self._rates.get(n) != 0}

    def _can_catch_up(self, name: str, beat: firewall.BeatOp, now: float) -> bool:
        return beat.hears_peers or self._sources(now) <= {name}

    def _bring_up_to_date(self, now: float) -> None:
        epochs = {
            name: beat.epoch
            for name in self.agents
            if (beat := self.membership.beat_of(name))
            and not beat.synced
            and self._can_catch_up(name, beat, now)
        }
        replication = self.replication()
        gap = any(Fault.GAP in replication.faults(name).values() for name in self.seated)
        self._catch_up.step(epochs, self._sources(now), now, gap=gap)

    def _orders(self, name: str, usable: list[str]) -> firewall.MemberConfig:
        config = self.config
        return firewall.MemberConfig(
            heartbeat=config.heartbeat,
            silence=config.silence,
            level=config.level,
            hold=config.hold,
            hold_limit=config.hold_limit,
            address=config.members[name].address,
            members=[member.address for member in config.members.values()],
            peers=[config.members[peer].address for peer in usable if peer != name],
            secret=self._secret,
            region=self._region([name]),
        )

    def _region(self, members: Collection[str]) -> firewall.Region:
        # A switch that cannot match IPv6 sends all of it with the outside traffic.
        slots = [
            prefix
            for slot, prefix in enumerate(self.domain.slots)
            if self.seating.member_for(
                slot if prefix.version == 4 or self._steering.capabilities.ipv6 else None
            )
            in members
        ]
        outside = self.seating.member_for(None) in members
        return firewall.Region(local=self.domain.prefixes, slots=slots, outside=outside)

    def status(self) -> ClusterStatus:
        shares = self.seating.shares(self.domain)
        members = [
            MemberStatus(
                name=name,
                state=self.membership.state(name, name in shares, monotonic()),
                share=shares.get(name, 0.0),
                slots=list(map(str, self.seating.slots_of(name, self.domain))),
                rate=self._rates.get(name, 0.0),
                ruleset=beat.ruleset if (beat := self.membership.beat_of(name)) else None,
                problem=self._member_problem(name),
            )
            for name in self.config.members
        ]
        standby = min(self.config.standbys, len(members) - self.wanted)
        return ClusterStatus(
            members=members,
            wanted_active=self.wanted,
            wanted_standby=standby,
            need=self._demand.need,
            ruleset=None if self.ruleset is None else firewall.digest_of(self.ruleset),
            problem=self._problem(members, standby),
        )

    def _member_problem(self, name: str) -> str | None:
        if (beat := self.membership.beat_of(name)) is None:
            return "its agent has not connected"
        if beat.problem or name not in self.agents:
            return beat.problem
        if not beat.hears_peers and self.config.level != "none" and len(self.agents) > 1:
            return "its conntrackd hears no other member; check the link between them"
        faults = self.replication().faults(name)
        if unreached := ", ".join(peer for peer in faults if faults[peer] is Fault.CUT):
            return f"its state does not reach {unreached}; check the link between them"
        return None

    def _problem(self, members: list[MemberStatus], standby: int) -> str | None:
        if not (seated := self.seated):
            fate = "dropped" if self.config.when_all_fail == "closed" else "not filtered"
            return f"no member is in service, and traffic without a bypass is {fate}"
        if silent := [m.name for m in members if m.name in seated and m.state == State.SILENT]:
            return f"no heartbeat from {', '.join(silent)}, still in service for want of a better"
        if names := ", ".join(self.cut_off()):
            return f"{names} is not in step with the others; a failure would lose connections"
        if len(seated) < self.wanted:
            return f"only {len(seated)} of {self.wanted} members are active"
        if (ready := sum(member.state == State.STANDBY for member in members)) < standby:
            return f"only {ready} of {standby} standbys are ready"
        return None

    def _record(self) -> ClusterRecord:
        return ClusterRecord(
            name=self.name,
            slots=dict(zip(self.domain.slots, self.seating.seats, strict=False)),
            members=dict(self.seating.members),
            drained=sorted(self.membership.drained),
            resized=(self.wanted, self.config.actives),
        )


def _check_can_move(cut_off: list[str]) -> None:
    if cut_off:
        raise Refusal(
            Code.CONFLICT,
            f"connections would be lost: {', '.join(cut_off)} is not in step with the other "
            "members; if that lasts, check the link between them",
        )
