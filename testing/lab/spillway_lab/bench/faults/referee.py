"""Keeps the load going, reads the table and sends probes all the while, and records the harm."""

import asyncio
import math
import random
import threading
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager
from functools import partial
from time import monotonic
from typing import NamedTuple, TypeVar

from spillway.api.messages import Action
from spillway_lab.bench.faults import judge, transfers
from spillway_lab.bench.faults.churn import LONG, Churn
from spillway_lab.bench.faults.judge import Evidence, Excuses, Finding, Harm, Probe
from spillway_lab.bench.faults.ledger import Account
from spillway_lab.bench.faults.probes import Probes
from spillway_lab.bench.faults.reading import read_table
from spillway_lab.bench.faults.stage import Stage
from spillway_lab.processes import wait_for
from spillway_lab.requirements import LabError

T = TypeVar("T")

# How long the table has to come right once a round of faults is over.
PATIENCE = 45.0
_WATCH_INTERVAL = 0.2
# Every so many seconds, so many shunts of each sort are probed.
_PROBE_INTERVAL, _PROBES_AT_ONCE = 0.1, 5
# Of each harm, in each round.
_FINDINGS_TOLD = 3


class Load(NamedTuple):
    """How many shunts there are, beside those that come and go one by one."""

    blocklist: int
    # Bypasses that last. A fifth of them are to hosts on the blocklist.
    bypasses: int
    # Bypasses that come and end together, in the faults that have them.
    crowd: int


class Referee:
    def __init__(self, stage: Stage, load: Load, seed: int, tell: Callable[[str], None]) -> None:
        self.stage, self.load = stage, load
        self.churn = Churn(stage.token, stage.lab.token, seed)
        self.patience = PATIENCE
        self.findings: dict[tuple[Harm, str], Finding] = {}
        self.excuses = Excuses()
        # The ids of each part of the load.
        self.blocklist: list[str] = []
        self.bypasses: list[str] = []
        self.crowd: list[str] = []
        # The seconds that one shunt of many took to install, when that was last done.
        self.install_seconds = 0.0
        self.counts: Counter[str] = Counter()
        self.most_entries = 0
        # The longest after a bypass's deadline that a packet took it.
        self.latest_packet = 0.0
        self.zeek_shunts: set[str] = set()
        self.long, self.short = transfers.Fate(), transfers.Fate()
        self._tell = tell
        self._told: Counter[Harm] = Counter()
        # Whether deletes have been refused in this round. A bypass that has to be added again
        # then ends, since its guard cannot be lifted.
        self.deletes_refused = False
        self._round_began = monotonic()
        self._chance = random.Random(seed)
        self._jobs: list[Future[None]] = []
        self._reading = threading.Lock()
        self._next_reading = 0.0
        # Shunts that had entries at the last reading, and should by now have none.
        self._suspects: list[str] = []
        self._defaults = judge.default_paths(wait_for("the switch's table", self._read))

    @contextmanager
    def watching(self) -> Iterator[None]:
        stop = threading.Event()
        jobs: list[Callable[[Callable[[], bool]], None]] = [
            lambda stopped: asyncio.run(self.churn.run(stopped)),
            self._watch,
            self._probe,
            self.stage.keep_dialling,
            partial(transfers.one_long, self.long),
            partial(transfers.many_short, self.short),
        ]
        self._probes = Probes()
        self.churn.on_answer = self._send
        with closing(self._probes):
            threads = [self._start(partial(job, stop.is_set)) for job in jobs]
            try:
                self.wait("the blocklist", self._fill_blocklist)
                self.top_up()
                # Probes that go nowhere, or a transfer that never began, would show no harm.
                self.wait("a probe to take a bypass", lambda: self.counts["allowed_passed"])
                self.wait("a probe to reach the firewall", lambda: self.counts["at_firewall"])
                self.wait("the long transfer", lambda: self.long.bytes)
                yield
                # A transfer that has stalled for good must not pass for one that is whole.
                so_far = self.long.bytes
                wait_for("the long transfer", lambda: self.long.bytes > so_far + 500_000, 120)
            finally:
                stop.set()
                for thread in threads:
                    thread.join(5)
        self._read()
        self._check_jobs()

    def wait(self, what: str, condition: Callable[[], object]) -> None:
        def ready() -> object:
            self._check_jobs()
            return condition()

        wait_for(what, ready, 2 * PATIENCE)

    def perform(self, work: Callable[[], Awaitable[T]]) -> T:
        done = self.churn.order(work)
        self.wait("the controller's answers", done.done)
        return done.result()

    def request_many(
        self, action: Action, hosts: list[int], deadline: float, policy: str = ""
    ) -> list[str]:
        began = monotonic()
        ids = self.perform(partial(self.churn.request_many, action, hosts, deadline, policy))
        granted = sum(self.churn.accounts[key].kept_until > began for key in ids)
        if granted >= self.load.bypasses:
            self.install_seconds = (monotonic() - began) / granted
        return ids

    def _fill_blocklist(self) -> bool:
        """Say whether it is whole. Requests are refused while the switch is reconnecting."""
        hosts = self.churn.new_hosts(self.load.blocklist - len(self.blocklist))
        ids = self.request_many(Action.BLOCK, hosts, math.inf)
        self.blocklist += [account.id for account in self.churn.lasting(ids)]
        return len(self.blocklist) == self.load.blocklist

    def top_up(self) -> None:
        """Replace the lasting bypasses that have had to give way."""
        churn = self.churn
        self.bypasses = [account.id for account in churn.lasting(self.bypasses)]
        if lacking := self.load.bypasses - len(self.bypasses):
            blocked = (account.host for account in churn.lasting(self.blocklist))
            hosts = [h for h in blocked if Account(h, Action.BYPASS).id not in churn.accounts]
            hosts = self._chance.sample(hosts, min(len(hosts), lacking // 5))
            hosts += churn.new_hosts(lacking - len(hosts))
            self.bypasses += self.request_many(Action.BYPASS, hosts, monotonic() + 2 * LONG)

    @contextmanager
    def removing(self, *, restart: bool) -> Iterator[None]:
        """Within, a fault takes entries away: all of them by a restart, or any by tampering."""
        tampering = self.excuses.tampering if restart else math.inf
        self.excuses = self.excuses._replace(removal=math.inf, gaps=math.inf, tampering=tampering)
        yield
        self.excuses = self.excuses._replace(removal=monotonic())

    def allow_giving_way(self) -> None:
        """Until the round is over."""
        self.excuses = self.excuses._replace(giving_way=math.inf)

    def end_round(self) -> float:
        """Return the seconds that the table took to come right; infinite if it never did."""
        seconds = self.settle()
        self._end_excuses("giving_way")
        self.deletes_refused, self._round_began = False, monotonic()
        self._told.clear()
        churn, stage = self.churn, self.stage
        self.wait(
            "a shunt that is stamped by the stepped clock",
            lambda: abs(churn.clock_offset - stage.clock_offset) < LONG,
        )
        self.top_up()
        return seconds

    def settle(self, foreign: str | None = None) -> float:
        """Wait until every part is back and the table is right, or record what stays wrong.

        Entries with the cookie `foreign` are another program's, and may stay.
        """
        began, absent = monotonic(), None
        while (waited := monotonic() - began) < 2 * PATIENCE:
            self._check_jobs()
            anew = self.stage.relay.served_since > self.excuses.removal
            if not (absent := self.stage.absent()):
                if anew and self.excuses.tampering < math.inf:
                    # A switch that has restarted is called ready only once it has every block.
                    self._end_excuses("gaps")
                doubts, older = self._doubts(foreign), self.churn.spared
                self.churn.spared = {doubt.subject for doubt in doubts or ()}
                if doubts is not None and (not doubts or waited > self.patience):
                    self._record(doubt for doubt in doubts if doubt.subject in older)
                    self._end_excuses("gaps", "tampering")
                    return math.inf if doubts else monotonic() - began
            time.sleep(0.1)
        log = self.stage.lab.controller.output()[-2000:]
        raise LabError(f"{absent or 'no switch'}. The controller's log ends:\n{log}")

    def _end_excuses(self, *names: str) -> None:
        now, old = monotonic(), self.excuses
        self.excuses = old._replace(**{name: min(now, getattr(old, name)) for name in names})

    def _doubts(self, foreign: str | None) -> list[Finding] | None:
        log = self.stage.lab.log()
        self.zeek_shunts |= {row["shunt_id"] for row in log if row["status"] == "installed"}
        if (evidence := self._read()) is None:
            return None
        evidence.others = [entry for entry in evidence.others if entry.cookie != foreign]
        found = [
            *judge.lost_blocks(evidence),
            *judge.wrong_shunts(evidence),
            *judge.wrong_downloads(evidence, log, self.stage.lab.log()),
            *judge.wrong_defaults(evidence, self._defaults),
        ]
        lost_entries = self.excuses.removal > self._round_began
        if self.excuses.giving_way == math.inf or (self.deletes_refused and lost_entries):
            kept = (evidence.kept.get(each.subject) for each in found)
            ids = [account.id for account in kept if account and account.action is Action.BYPASS]
            self.perform(partial(self.churn.follow_up, ids))
        # What has once stayed wrong is not waited for again.
        return [each for each in found if (Harm.MISMATCH, each.subject) not in self.findings]

    def _watch(self, stopped: Callable[[], bool]) -> None:
        while not stopped():
            if monotonic() > self._next_reading:
                self._read()
            time.sleep(0.05)

    def _read(self) -> Evidence | None:
        """Read the table, and judge it by what must hold even while faults last."""
        churn = self.churn
        with self._reading:
            said, before = churn.unchecked.copy(), churn.accounts.copy()
            if (reading := read_table()) is None:
                self._next_reading = monotonic() + _WATCH_INTERVAL
                return None
            evidence, excuses = Evidence(reading, before, churn.accounts.copy()), self.excuses
            due = {k: one for k, one in said.items() if judge.can_check(evidence, k, one, excuses)}
            self._record(judge.false_installs(evidence, due))
            self._record(judge.false_ends(evidence))
            self._record(judge.overdue_bypasses(evidence))
            if excuses.gaps < reading.began:
                self._record(judge.lost_blocks(evidence))
            for key, one in said.items():
                if churn.unchecked.get(key) is one:
                    del churn.unchecked[key]
            self.counts.update(readings=1, checked=len(due), excused=len(said) - len(due))
            self.most_entries = max(self.most_entries, len(reading.entries))
            self._suspects = list((evidence.held.keys() - evidence.kept.keys()) & before.keys())
            # Reading a large table must leave the switch and the controller most of the time.
            self._next_reading = monotonic() + max(_WATCH_INTERVAL, monotonic() - reading.began)
            return evidence

    def _probe(self, stopped: Callable[[], bool]) -> None:
        chance = random.Random(0)
        while not stopped():
            recent = list(self.churn.recent.copy())
            for ids in (recent, self._suspects, self.blocklist, self.bypasses, self.crowd):
                for key in chance.sample(ids, min(len(ids), _PROBES_AT_ONCE)):
                    self._send(self.churn.accounts[key])
            for probe, at_node in self._probes.arrivals(_PROBE_INTERVAL):
                self.counts["at_firewall"] += not at_node
                if at_node or probe.account.action is Action.BLOCK:
                    self._got_through(probe)

    def _send(self, account: Account) -> None:
        syns = account.action is Action.BYPASS and account.proto == "tcp"
        for syn in (False, True) if syns else (False,):
            probe = self._probes.send(account, syn=syn)
            if judge.why_forbidden(probe, self.churn.accounts, self.excuses, probe.sent):
                self.counts["forbidden_sent"] += 1

    def _got_through(self, probe: Probe) -> None:
        key, accounts = probe.account.id, self.churn.accounts
        if verdict := judge.why_forbidden(probe, accounts, self.excuses, monotonic()):
            why, harm = verdict
            self._record(
                [Finding(Harm.FORBIDDEN_PACKET, f"packet {probe.number}", f"{key}: {why}")]
            )
            self._record([Finding(harm, key, f"a packet got through {why}")] if harm else [])
        if probe.account.action is Action.BYPASS and not probe.syn:
            self.counts["allowed_passed"] += not verdict
            self.latest_packet = max(self.latest_packet, probe.sent - accounts[key].limit)

    def _record(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            if self.findings.setdefault((finding.harm, finding.subject), finding) is finding:
                self._told[finding.harm] += 1
                if self._told[finding.harm] <= _FINDINGS_TOLD:
                    self._tell(f"  {finding.harm}: {finding.subject}: {finding.detail}")

    def _start(self, job: Callable[[], None]) -> threading.Thread:
        outcome: Future[None] = Future()

        def work() -> None:
            try:
                job()
            except Exception as error:
                outcome.set_exception(error)

        self._jobs.append(outcome)
        thread = threading.Thread(target=work, daemon=True)
        thread.start()
        return thread

    def _check_jobs(self) -> None:
        """A judge or a load that has died would find nothing."""
        for job in self._jobs:
            if job.done():
                job.result()
