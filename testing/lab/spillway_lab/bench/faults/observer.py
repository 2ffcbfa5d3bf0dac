"""Keep the load running, read the table and send probes throughout, and record any harm."""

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
from spillway_lab.bench.faults import checks, routers, transfers
from spillway_lab.bench.faults.checks import Evidence, Exemptions, Finding, Harm, Probe
from spillway_lab.bench.faults.churn import LONG, Churn
from spillway_lab.bench.faults.environment import Environment
from spillway_lab.bench.faults.expectations import Expectation
from spillway_lab.bench.faults.probes import Probes
from spillway_lab.bench.faults.switches import RelayedSwitch
from spillway_lab.bench.faults.table import Entry, read_tables
from spillway_lab.processes import wait_for
from spillway_lab.requirements import LabError

T = TypeVar("T")

# The table has this long to become correct after a round of faults.
SETTLE_TIMEOUT = 45.0
_WATCH_INTERVAL = 0.2
# At this interval, this many shunts of each sort are probed.
_PROBE_INTERVAL, _PROBES_AT_ONCE = 0.1, 5
# This many findings of each harm are printed in each round.
_FINDINGS_PRINTED = 3


class Load(NamedTuple):
    """The numbers of shunts in the load, besides those of the random steps."""

    blocklist: int
    # These bypasses last for the whole run. A fifth of them are to hosts on the blocklist.
    bypasses: int
    # These bypasses begin and end together, in the faults that use a batch.
    batch: int


class Observer:
    def __init__(
        self, env: Environment, load: Load, seed: int, progress: Callable[[str], None]
    ) -> None:
        self.env, self.load = env, load
        self.churn = Churn(env.token, env.lab.token, seed)
        self.settle_timeout = SETTLE_TIMEOUT
        self.findings: dict[tuple[Harm, str], Finding] = {}
        self.exemptions = Exemptions()
        # These are the ids of the shunts in each part of the load.
        self.blocklist: list[str] = []
        self.bypasses: list[str] = []
        self.batch: list[str] = []
        # This is the install time for each shunt of the latest large batch, in seconds.
        self.install_seconds = 0.0
        self.counts: Counter[str] = Counter()
        self.most_entries = 0
        # This is the longest time after a bypass's deadline at which a packet still took it.
        self.latest_packet = 0.0
        self.zeek_shunts: set[str] = set()
        self.long, self.short = transfers.TransferStats(), transfers.TransferStats()
        self._progress = progress
        self._printed: Counter[Harm] = Counter()
        # This is true if deletes have been refused in this round. A bypass that has to be added
        # again then ends, because its guard cannot be removed.
        self.deletes_refused = False
        self._round_began = monotonic()
        # When each switch last came back empty.
        self._restarts: dict[RelayedSwitch, float] = {}
        # How many faults are removing entries at this moment.
        self._removing = 0
        self._random = random.Random(seed)
        self._jobs: list[Future[None]] = []
        self._reading = threading.Lock()
        self._next_reading = 0.0
        # These shunts had entries at the last reading, and should have none by now.
        self._suspects: list[str] = []
        self._defaults = checks.default_paths(wait_for("the switch's table", self._read))

    @contextmanager
    def watching(self) -> Iterator[None]:
        stop = threading.Event()
        jobs: list[Callable[[Callable[[], bool]], None]] = [
            lambda stopped: asyncio.run(self.churn.run(stopped)),
            self._watch,
            self._probe,
            self.env.keep_reconnecting,
            partial(transfers.one_long, self.long),
            partial(transfers.many_short, self.short),
        ]
        neighbours = self.env.neighbours
        if neighbours:
            jobs.append(routers.keep_shaking_hands)
        links = self.env.lab.settings.layout.links
        self._probes = Probes(links, neighbours.macs if neighbours else {})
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

        wait_for(what, ready, 2 * SETTLE_TIMEOUT)

    def perform(self, work: Callable[[], Awaitable[T]]) -> T:
        done = self.churn.submit(work)
        self.wait("the controller's answers", done.done)
        return done.result()

    def request_many(
        self, action: Action, hosts: list[int], deadline: float, policy: str = ""
    ) -> list[str]:
        began = monotonic()
        ids = self.perform(partial(self.churn.request_many, action, hosts, deadline, policy))
        granted = sum(self.churn.expectations[key].kept_until > began for key in ids)
        if granted >= self.load.bypasses:
            self.install_seconds = (monotonic() - began) / granted
        return ids

    def _fill_blocklist(self) -> bool:
        """Request the missing blocks, and return whether the blocklist is complete.

        Requests are refused while the switch is reconnecting.
        """
        hosts = self.churn.new_hosts(self.load.blocklist - len(self.blocklist))
        ids = self.request_many(Action.BLOCK, hosts, math.inf)
        self.blocklist += [expected.id for expected in self.churn.lasting(ids)]
        return len(self.blocklist) == self.load.blocklist

    def top_up(self) -> None:
        """Replace the lasting bypasses that the controller has had to end early."""
        churn = self.churn
        self.bypasses = [expected.id for expected in churn.lasting(self.bypasses)]
        if lacking := self.load.bypasses - len(self.bypasses):
            blocked = (expected.host for expected in churn.lasting(self.blocklist))
            hosts = [
                h for h in blocked if Expectation(h, Action.BYPASS).id not in churn.expectations
            ]
            hosts = self._random.sample(hosts, min(len(hosts), lacking // 5))
            hosts += churn.new_hosts(lacking - len(hosts))
            self.bypasses += self.request_many(Action.BYPASS, hosts, monotonic() + 2 * LONG)

    @contextmanager
    def removing(self, *restarting: RelayedSwitch) -> Iterator[None]:
        """Exempt missing entries while these switches restart, or with none, while tampering."""
        tampering = self.exemptions.tampering if restarting else math.inf
        self._restarts |= dict.fromkeys(restarting, math.inf)
        self._removing += 1
        self.exemptions = self.exemptions._replace(
            removal=math.inf, gaps=math.inf, tampering=tampering
        )
        yield
        self._restarts |= dict.fromkeys(restarting, monotonic())
        self._removing -= 1
        if not self._removing:
            self.exemptions = self.exemptions._replace(removal=monotonic())

    def allow_early_ends(self) -> None:
        """Let the controller end bypasses early, until the round is over."""
        self.exemptions = self.exemptions._replace(early_ends=math.inf)

    def end_round(self) -> float:
        """Return the seconds until the table was correct, or infinity if it never was."""
        seconds = self.settle()
        self._end_exemptions("early_ends")
        self.deletes_refused, self._round_began = False, monotonic()
        self._printed.clear()
        churn, env = self.churn, self.env
        self.wait(
            "a shunt that is stamped by the stepped clock",
            lambda: abs(churn.clock_offset - env.clock_offset) < LONG,
        )
        self.top_up()
        return seconds

    def settle(self, foreign: str | None = None) -> float:
        """Wait until every part is back and the table is right, or record what stays wrong.

        Entries with the cookie `foreign` are another program's, and may stay.
        """
        began, missing_part = monotonic(), None
        while (waited := monotonic() - began) < 2 * SETTLE_TIMEOUT:
            self._check_jobs()
            reconnected = all(s.relay.served_since > at for s, at in self._restarts.items())
            if not (missing_part := self.env.missing_part()):
                if reconnected and self.exemptions.tampering < math.inf:
                    # A switch that has restarted is called ready only once it has every block.
                    self._end_exemptions("gaps")
                mismatches, older = self._find_mismatches(foreign), self.churn.suspended
                self.churn.suspended = {mismatch.subject for mismatch in mismatches or ()}
                if mismatches is not None and (not mismatches or waited > self.settle_timeout):
                    self._record(mismatch for mismatch in mismatches if mismatch.subject in older)
                    self._end_exemptions("gaps", "tampering")
                    return math.inf if mismatches else monotonic() - began
            time.sleep(0.1)
        raise LabError(missing_part or "no switch")

    def _end_exemptions(self, *names: str) -> None:
        now, old = monotonic(), self.exemptions
        self.exemptions = old._replace(**{name: min(now, getattr(old, name)) for name in names})

    def _find_mismatches(self, foreign: str | None) -> list[Finding] | None:
        log = self.env.lab.log()
        self.zeek_shunts |= {row["shunt_id"] for row in log if row["status"] == "installed"}
        if (evidence := self._read()) is None:
            return None
        evidence.others = [entry for entry in evidence.others if entry.cookie != foreign]
        found = [
            *checks.lost_blocks(evidence),
            *checks.wrong_shunts(evidence),
            *checks.wrong_downloads(evidence, log, self.env.lab.log()),
            *checks.wrong_defaults(evidence, self._possible_defaults()),
        ]
        lost_entries = self.exemptions.removal > self._round_began
        if self.exemptions.early_ends == math.inf or (self.deletes_refused and lost_entries):
            kept = (evidence.kept.get(each.subject) for each in found)
            ids = [
                expected.id for expected in kept if expected and expected.action is Action.BYPASS
            ]
            self.perform(partial(self.churn.follow_up, ids))
        # A mismatch that is already recorded is not waited for again.
        return [each for each in found if (Harm.MISMATCH, each.subject) not in self.findings]

    def _possible_defaults(self) -> list[Entry]:
        """Return the default entries, less those that a switch with no extensions cannot have."""
        poor = tuple(each.name for each in self.env.switches if each.relay.limited)
        return [e for e in self._defaults if e.switch not in poor or not e.field("tcp_flags")]

    def _watch(self, stopped: Callable[[], bool]) -> None:
        while not stopped():
            if monotonic() > self._next_reading:
                self._read()
            time.sleep(0.05)

    def _read(self) -> Evidence | None:
        """Read the table, and check what must be true even while faults are active."""
        churn = self.churn
        with self._reading:
            unchecked, before = churn.unchecked.copy(), churn.expectations.copy()
            if (reading := read_tables(each.name for each in self.env.switches)) is None:
                self._next_reading = monotonic() + _WATCH_INTERVAL
                return None
            evidence, exemptions = (
                Evidence(self.env.border, reading, before, churn.expectations.copy()),
                self.exemptions,
            )
            due = {
                k: one
                for k, one in unchecked.items()
                if checks.can_check(evidence, k, one, exemptions)
            }
            self._record(checks.false_installs(evidence, due))
            self._record(checks.false_ends(evidence))
            self._record(checks.overdue_bypasses(evidence))
            if exemptions.gaps < reading.began:
                self._record(checks.lost_blocks(evidence))
            for key, one in unchecked.items():
                if churn.unchecked.get(key) is one:
                    del churn.unchecked[key]
            self.counts.update(readings=1, checked=len(due), excused=len(unchecked) - len(due))
            self.most_entries = max(self.most_entries, len(reading.entries))
            self._suspects = list((evidence.by_shunt.keys() - evidence.kept.keys()) & before.keys())
            # Reading a large table must leave the switch and the controller most of the time.
            self._next_reading = monotonic() + max(_WATCH_INTERVAL, monotonic() - reading.began)
            return evidence

    def _probe(self, stopped: Callable[[], bool]) -> None:
        rng = random.Random(0)
        while not stopped():
            recent = list(self.churn.recent.copy())
            for ids in (recent, self._suspects, self.blocklist, self.bypasses, self.batch):
                for key in rng.sample(ids, min(len(ids), _PROBES_AT_ONCE)):
                    self._send(self.churn.expectations[key])
            for probe, at_node in self._probes.arrivals(_PROBE_INTERVAL):
                self.counts["at_firewall"] += not at_node
                if at_node or probe.expected.action is Action.BLOCK:
                    self._got_through(probe)

    def _send(self, expected: Expectation) -> None:
        syns = expected.action is Action.BYPASS and expected.proto == "tcp"
        for syn in (False, True) if syns else (False,):
            probe = self._probes.send(expected, syn=syn)
            if checks.why_forbidden(probe, self.churn.expectations, self.exemptions, probe.sent):
                self.counts["forbidden_sent"] += 1

    def _got_through(self, probe: Probe) -> None:
        key, expectations = probe.expected.id, self.churn.expectations
        if verdict := checks.why_forbidden(probe, expectations, self.exemptions, monotonic()):
            why, harm = verdict
            self._record(
                [Finding(Harm.FORBIDDEN_PACKET, f"packet {probe.number}", f"{key}: {why}")]
            )
            self._record([Finding(harm, key, f"a packet got through {why}")] if harm else [])
        if probe.expected.action is Action.BYPASS and not probe.syn:
            self.counts["allowed_passed"] += not verdict
            self.latest_packet = max(self.latest_packet, probe.sent - expectations[key].limit)

    def _record(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            if self.findings.setdefault((finding.harm, finding.subject), finding) is finding:
                self._printed[finding.harm] += 1
                if self._printed[finding.harm] <= _FINDINGS_PRINTED:
                    self._progress(f"  {finding.harm}: {finding.subject}: {finding.detail}")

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
        """Raise the error of any thread that has died, because the run would then find nothing."""
        for job in self._jobs:
            if job.done():
                job.result()
