"""Keeps the load going, reads the table all the while, and says when it has come right."""

import asyncio
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from time import monotonic

from spillway.api.messages import Action
from spillway_lab.bench.faults import judge, transfers
from spillway_lab.bench.faults.churn import Churn
from spillway_lab.bench.faults.judge import Books, Finding, Harm
from spillway_lab.bench.faults.reading import Reading, read_table
from spillway_lab.bench.faults.stage import Stage
from spillway_lab.processes import wait_for
from spillway_lab.requirements import LabError

# How long the table has to come right once a fault is over.
PATIENCE = 45.0
_WATCH_INTERVAL = 0.2


class Referee:
    def __init__(self, stage: Stage, seed: int, tell: Callable[[str], None]) -> None:
        self.stage = stage
        self.churn = Churn(stage.token, seed)
        self.patience = PATIENCE
        self.findings: dict[tuple[Harm, str], Finding] = {}
        # The seconds that each verdict had to wait; infinite if the table never came right.
        self.recoveries: list[float] = []
        self.readings = 0
        self.zeek_shunts: set[str] = set()
        self.long, self.short = transfers.Fate(), transfers.Fate()
        self._tell = tell
        self._jobs: list[Future[None]] = []
        # Since when nothing but the controller has touched the table, if that is so.
        self._whole_since: float | None = monotonic()
        self._defaults = judge.default_paths(wait_for("the switch's table", read_table))

    @contextmanager
    def watching(self) -> Iterator[None]:
        stop = threading.Event()
        jobs: list[Callable[[Callable[[], bool]], None]] = [
            lambda stopped: asyncio.run(self.churn.run(stopped)),
            self._watch,
            partial(transfers.one_long, self.long),
            partial(transfers.many_short, self.short),
        ]
        threads = [self._start(partial(job, stop.is_set)) for job in jobs]
        try:
            self.wait_for_load()
            yield
            # A transfer that has stalled for good must not pass for one that is whole.
            so_far = self.long.bytes
            wait_for("the long transfer", lambda: self.long.bytes > so_far + 500_000, 120)
        finally:
            stop.set()
            for thread in threads:
                thread.join(5)
        self._check_jobs()

    def wait(self, what: str, condition: Callable[[], object]) -> None:
        def ready() -> object:
            self._check_jobs()
            return condition()

        wait_for(what, ready, 2 * PATIENCE)

    def wait_for_load(self) -> None:
        """Until a fault has something to harm."""
        self.wait("blocks, bypasses and a transfer", self._is_under_way)

    def excuse_gaps(self) -> None:
        """The fault itself takes entries away, so blocks may be missing until the next verdict."""
        self._whole_since = None

    def settle(self, foreign: str | None = None) -> None:
        """Wait until every part is back and the table is right, or record what stays wrong.

        Entries with the cookie `foreign` are another program's, and may stay.
        """
        began = monotonic()
        while True:
            self._check_jobs()
            absent, doubts = self.stage.absent(), self._doubts(foreign)
            self.churn.spared = {doubt.subject for doubt in doubts or ()}
            late = monotonic() - began > self.patience
            if doubts is not None and not absent and (late or not doubts):
                self._record(doubts)
                self._whole_since = monotonic()
                self.recoveries.append(math.inf if doubts else monotonic() - began)
                return
            if monotonic() - began > 2 * PATIENCE:
                log = self.stage.lab.controller.output()[-2000:]
                raise LabError(f"{absent or 'no switch'}. The controller's log ends:\n{log}")
            time.sleep(0.1)

    def _doubts(self, foreign: str | None) -> list[Finding] | None:
        log, flags = self.stage.lab.log(), self.stage.tcp_flags
        self.zeek_shunts |= {row["shunt_id"] for row in log if row["status"] == "installed"}
        reading, books = self._read()
        if reading is None:
            return None
        reading = reading._replace(entries=[e for e in reading.entries if e.cookie != foreign])
        found = [
            *judge.lost_blocks(reading, books),
            *judge.wrong_shunts(reading, books, tcp_flags=flags),
            *judge.wrong_downloads(reading, log, self.stage.lab.log(), tcp_flags=flags),
            *judge.wrong_defaults(reading, self._defaults),
        ]
        return [each for each in found if (each.harm, each.subject) not in self.findings]

    def _watch(self, stopped: Callable[[], bool]) -> None:
        while not stopped():
            reading, books = self._read()
            if reading is not None:
                self._record(judge.overdue_bypasses(reading, books))
                if (since := self._whole_since) is not None and since < reading.began:
                    self._record(judge.lost_blocks(reading, books))
            time.sleep(_WATCH_INTERVAL)

    def _read(self) -> tuple[Reading | None, Books]:
        before, reading = self.churn.accounts.copy(), read_table()
        self.readings += reading is not None
        return reading, Books(before, self.churn.accounts.copy())

    def _record(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            if self.findings.setdefault((finding.harm, finding.subject), finding) is finding:
                self._tell(f"  {finding.harm}: {finding.subject}: {finding.detail}")

    def _is_under_way(self) -> bool:
        enough = all(len(self.churn.lasting(a)) >= 3 for a in (Action.BYPASS, Action.BLOCK))
        return enough and self.long.bytes > 0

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
