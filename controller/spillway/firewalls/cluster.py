"""Follow a cluster's members, seat them, and tell the switch and their agents."""

import asyncio
import logging
import secrets
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from time import monotonic

from spillway.api import firewall
from spillway.api.messages import Code, Flow, Refusal
from spillway.backends.openflow.connection import Disconnected, Pending
from spillway.backends.openflow.groups import group_of, ports, routes
from spillway.backends.openflow.switch import Switch
from spillway.firewalls.catch_up import CatchUp
from spillway.firewalls.membership import Membership
from spillway.firewalls.replication import Fault, Replication
from spillway.firewalls.traffic import Traffic
from spillway.interfaces.store import ClusterRecord
from spillway.model import slots as seating
from spillway.model.shunt import ends_of
from spillway.model.slots import slot_of
from spillway.model.topology import DomainConfig
from spillway.storage.journal import Journal
from spillway.util.tasks import Tasks

log = logging.getLogger(__name__)

# How long an operator's order waits for proof that replication works, and how often it looks.
_PROOF_WAIT, _PROOF_POLL = 3.0, 0.02


class ClusterManager:
    def __init__(
        self, name: str, domain: DomainConfig, switch: Switch, ruleset: str | None, journal: Journal
    ) -> None:
        assert domain.cluster is not None
        self.name = name
        self.domain = domain
        self.config = config = domain.cluster
        self.switch = switch
        self.ruleset = ruleset
        self.traffic = Traffic(domain, switch.table)
        self.agents: dict[str, Callable[[firewall.Event], None]] = {}
        self._journal = journal
        self._catch_up = CatchUp(self.agents, self._region)
        self._secret = secrets.token_hex(32)
        self._ordered: tuple[object, ...] = ()
        self._tasks = Tasks()
        # Whether the switch took the last change.
        self._confirmed = True
        stored = journal.cluster(name)
        self.seating = (
            seating.carry_over(stored.slots, stored.members, domain)
            if stored
            else seating.SlotAssignment()
        )
        self.membership = Membership(config, self.seated, monotonic())
        self.membership.drained = config.members.keys() & (stored.drained if stored else ())
        self.wanted = config.actives
        if stored and stored.resized and stored.resized[1] == config.actives:
            self.wanted = min(stored.resized[0], len(config.members))
        self.refit()

    def succeed(self, old: "ClusterManager") -> None:
        """After a reload, the members that stay are connected, and get any new rules and orders."""
        self._secret = old._secret
        if self.config == old.config:
            self.membership, self.traffic.demand = old.membership, old.traffic.demand
        for name, send in old.agents.items():
            if name in self.config.members:
                self.join(name, send)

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
        try:
            while True:
                await asyncio.sleep(self.config.heartbeat / 2)
                self.review()
                self.traffic.read(self.seated, monotonic())
        finally:
            await self._tasks.cancel()

    def refit(self) -> list[int]:
        """Make the table follow the seating, and return the cookies of the entries that change."""
        table, groups = self.switch.table, self.switch.able.groups
        if groups:
            for place, port in ports(self.seating, self.domain).items():
                table.groups[group_of(self.domain, *place).id] = port
        return table.reroute(routes(self.seating, self.domain, groups=groups))

    def ports_changed(self) -> None:
        self.membership.see_ports(self.switch.port_is_up, monotonic())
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
        cut_off = await self._test_replication()
        if drained and self.membership.usable(self.seated, monotonic()) == [member]:
            raise Refusal(Code.CONFLICT, f"no other member is ready to take over from {member}")
        if drained and member in self.seated:
            _check_can_move(cut_off)
        names = self.membership.drained - {member} | ({member} if drained else set())
        record = self._record().model_copy(update={"drained": sorted(names)})
        self._journal.order(record, actor, "drained" if drained else "restored", f"member {member}")
        self.membership.drained = names
        return await self._settled()

    async def resize(self, active: int | None, actor: str) -> bool:
        active = active or self.config.actives
        if active > (most := min(len(self.config.members), len(self.domain.slots))):
            raise Refusal(
                Code.INVALID, f"active: the config has members and slots for at most {most}"
            )
        cut_off = await self._test_replication()
        if active < len(self.seated):
            _check_can_move(cut_off)
        record = self._record().model_copy(update={"resized": (active, self.config.actives)})
        self._journal.order(record, actor, "resized", f"to {active} active members the cluster")
        self.wanted = active
        return await self._settled()

    def review(self) -> None:
        """Nothing changes while the switch is away, since it would go on as before."""
        if not self.switch.steerable:
            return
        now = monotonic()
        usable = self.membership.usable(self.seated, now)
        # A new seat would take slots whose state may not have left their member.
        wanted = min(self.wanted, len(self.seated)) if self.cut_off() else self.wanted
        after = seating.reseat(self.seating, usable, wanted, self.domain)
        if after != self.seating:
            self._change(after, now)
        if (ordered := (after, sorted(usable), self.switch.able.ipv6)) != self._ordered:
            self._ordered = ordered
            for name, send in self.agents.items():
                send(self._orders(name, usable))
        self._bring_up_to_date(now)

    async def _test_replication(self) -> list[str]:
        """Wait for probes that are sent from now on, and return the members that are cut off."""
        # The next may have gone already, and not been reported.
        after = {name: sent + 1 for name, sent in self.replication().sent().items()}
        for _ in range(round(_PROOF_WAIT / _PROOF_POLL)):
            if not self.cut_off(after):
                break
            await asyncio.sleep(_PROOF_POLL)
        return self.cut_off(after)

    def _change(self, after: seating.SlotAssignment, now: float) -> None:
        before, self.seating = self.seated, after
        cookies = self.refit()
        self._tasks.start(self._send(self.switch.push_groups(), cookies))
        self._journal.note_domain(self._record())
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

    async def _send(self, groups: Pending | None, cookies: list[int]) -> None:
        """Reconciliation mends and reports whatever does not get through."""
        self._confirmed = False
        with suppress(Disconnected):
            errors = await self.switch.sync(cookies, failover=True)
            self._confirmed = not errors and not (groups and (await groups.reply()).errors)

    async def _settled(self) -> bool:
        self._confirmed = True
        self.review()
        await self._tasks.wait()
        return self.switch.ready and self._confirmed

    def _sources(self, now: float) -> set[str]:
        """A member that has only lost the controller still has state that no other may have."""
        silent = self.membership.is_silent
        return {n for n in self.seated if not silent(n, now) or self.traffic.is_forwarding(n)}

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
                slot if prefix.version == 4 or self.switch.able.ipv6 else None
            )
            in members
        ]
        outside = self.seating.member_for(None) in members
        return firewall.Region(local=self.domain.prefixes, slots=slots, outside=outside)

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
