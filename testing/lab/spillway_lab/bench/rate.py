"""Confirmed, stored shunts a second, beside a plain os-ken application, with many shunts live.

Each has a bridge of its own, which is empty while the other is measured: whenever a table
changes, Open vSwitch visits every entry with a timeout, on all of its bridges.
"""

import asyncio
import re
import sys
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from spillway.api import messages as m
from spillway.api.client import DEFAULT_URL, Client, Stream, Unreachable
from spillway_lab.bench import plain_app
from spillway_lab.bench.common import tell
from spillway_lab.bench.plain_app import IN_FLIGHT, LIFETIME, LOCAL_HOST, REMOTE_PORT, flow_of
from spillway_lab.ovs import OpenVSwitch
from spillway_lab.processes import Daemon, run, wait_for
from spillway_lab.requirements import LabError

ENTRIES_PER_SHUNT = 4

_OURS, _THEIRS = "border", "plain"
_TOKEN = "of-a-controller-in-a-sandbox"
_TIMEOUT = 300.0
_PROBE_PAUSE = 0.002
# The controller begins to end a shunt this long before its deadline.
_HEAD_START = 0.1
_CONFIG = """
[switches.border]
dpid = 1
max_entries = 100000

[domains.campus]
switch = "border"
lan = [{ port = 1, prefixes = ["192.0.2.0/24"] }]
wan_port = 3
firewall = { lan_port = 4, wan_port = 5 }
sensor_groups.a.sensors = { zeek = 6 }

[clients.bench]
token_file = "bench.token"
rate = 1e6
burst = 1000000
"""


class Plan(NamedTuple):
    sizes: tuple[int, ...]
    repeats: int
    # How many shunts are added, and timed, on top of those that are live.
    batch: int
    probe_seconds: float
    # How often the slower measurements are repeated.
    restarts: int


class Level(NamedTuple):
    """What was measured with so many shunts live."""

    live: int
    shunts_per_s: list[float]
    baseline_shunts_per_s: list[float]
    # Of a batch that shares one deadline.
    ends_per_s: list[float]
    # Of lone requests and revokes, while the controller goes on reading the counters.
    answers_ms: list[float]
    # From the switch's connection until its table is right, if it was whole and if it was empty.
    reconcile_s: list[float]
    refill_s: list[float]
    # The most that the controller has held so far.
    memory_mb: float


def measure(plan: Plan) -> list[Level]:
    try:
        return asyncio.run(_measure(plan))
    except (Unreachable, TimeoutError) as error:
        raise LabError(f"the benchmark broke off: {error or 'no answer in time'}") from None


async def _measure(plan: Plan) -> list[Level]:
    async with AsyncExitStack() as stack:
        # Not in the sandbox's /run, which is memory: the store has to meet a real disk.
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="spillway-", dir="/var/tmp")))
        ovs = OpenVSwitch(folder)
        stack.callback(ovs.stop)
        ours = _Controller(
            folder, ovs, await stack.enter_async_context(Client(DEFAULT_URL, _TOKEN))
        )
        stack.callback(ours.daemon.stop)
        theirs = await stack.enter_async_context(_plain_app())
        ovs.add_bridge(_OURS, 1, {}, "127.0.0.1:6653")
        ovs.add_bridge(_THEIRS, 2, {}, f"127.0.0.1:{plain_app.OPENFLOW_PORT}")
        await theirs.answer()
        ours.until_reconciled()
        levels = []
        for before, live in zip((0, *plan.sizes), plan.sizes, strict=False):
            tell(f"filling the table to {live:,} shunts")
            await ours.add(range(before, live))
            levels.append(await _level(plan, live, ovs, ours, theirs))
        return levels


async def _level(
    plan: Plan, live: int, ovs: OpenVSwitch, ours: "_Controller", theirs: "_PlainApp"
) -> Level:
    rates, baseline_rates, batch = [], [], range(live, live + plan.batch)
    tell(f"{plan.repeats} batches of {plan.batch:,} more shunts, with {live:,} live")
    for _ in range(plan.repeats):
        rates.append(plan.batch / await ours.add(batch))
        await ours.take_back()
    tell(f"{plan.restarts} batches that share a deadline, with {live:,} live")
    lifetime = 2 * plan.batch / min(rates) + 1
    ends = [plan.batch / await ours.expire(batch, lifetime) for _ in range(plan.restarts)]
    tell(f"lone requests with {live:,} live")
    answers = await ours.probe(live, plan.probe_seconds)
    tell("the same batches from the baseline")
    # Our reading of the counters must not take the switch's time from the baseline.
    ours.stop()
    our_entries = _shunt_entries(ovs, _OURS)
    ovs.ofctl("del-flows", _OURS)
    await theirs.obey("add", range(live))
    _check_same_entries(our_entries, _shunt_entries(ovs, _THEIRS), live)
    for _ in range(plan.repeats):
        baseline_rates.append(plan.batch / await theirs.obey("add", batch))
        await theirs.obey("delete", batch)
    ovs.ofctl("del-flows", _THEIRS)
    tell(f"reconciling {live:,} shunts")
    refills = [ours.restart(live, wipe=True) for _ in range(plan.restarts)]
    reconciles = [ours.restart(live, wipe=False) for _ in range(plan.restarts)]
    memory = ours.peak_memory_mb()
    return Level(live, rates, baseline_rates, ends, answers, reconciles, refills, memory)


def _shunt_entries(ovs: OpenVSwitch, bridge: str) -> set[str]:
    """As the switch itself tells them, less the cookies and the timeouts."""
    table = ovs.ofctl("--no-stats", "dump-flows", bridge)
    return set(re.findall(r"priority=4\d{3},.*", table))


def _check_same_entries(ours: set[str], theirs: set[str], live: int) -> None:
    if ours != theirs or len(ours) != ENTRIES_PER_SHUNT * live:
        raise LabError(
            f"with {live} shunts the controller has {len(ours)} entries and the baseline "
            f"{len(theirs)}, of which {len(ours & theirs)} are the same"
        )


class _Controller:
    def __init__(self, folder: Path, ovs: OpenVSwitch, client: Client) -> None:
        (folder / "spillway.toml").write_text(_CONFIG)
        (folder / "bench.token").touch(0o600)
        (folder / "bench.token").write_text(_TOKEN)
        command = sys.executable, "-m", "spillway", "controller", "-c", "spillway.toml"
        self.daemon = Daemon(folder / "controller.log", command)
        self._ovs = ovs
        self._client = client
        self._ids = 0
        self._latest: list[str] = []
        self._peak_kb = 0

    async def add(self, numbers: Iterable[int]) -> float:
        requests = [self._request(number) for number in numbers]
        self._latest = [request.id for request in requests]
        async with self._stream() as stream:
            return await perform(stream, requests)

    async def take_back(self) -> None:
        async with self._stream() as stream:
            await perform(stream, [m.RevokeOp(id=each) for each in self._latest])

    async def expire(self, numbers: range, lifetime: float) -> float:
        """The seconds from a shared deadline until each end is confirmed and no entry is left."""
        entries, deadline = self._entries(), time.monotonic() + lifetime
        requests = (self._request(n, max(0.1, deadline - time.monotonic())) for n in numbers)
        async with self._stream() as stream:
            await perform(stream, requests)
            in_time = time.monotonic() < deadline - _HEAD_START
            for _ in numbers:
                await _confirmed(stream)
        wait_for("the batch's entries to go", lambda: self._entries() <= entries, _TIMEOUT)
        if not in_time:
            # The deadline came while the batch was still being installed.
            return await self.expire(numbers, 2 * lifetime)
        return time.monotonic() - (deadline - _HEAD_START)

    def _entries(self) -> int:
        return int(re.findall(r"flow_count=(\d+)", self._ovs.ofctl("dump-aggregate", _OURS))[0])

    async def probe(self, number: int, seconds: float) -> list[float]:
        times, end = [], time.monotonic() + seconds
        async with self._stream() as stream:
            while time.monotonic() < end:
                request = self._request(number)
                for op in (request, m.RevokeOp(id=request.id)):
                    times.append(1000 * await perform(stream, [op]))
                    await asyncio.sleep(_PROBE_PAUSE)
        return times

    def stop(self) -> None:
        self.peak_memory_mb()
        self.daemon.stop()

    def restart(self, live: int, *, wipe: bool) -> float:
        self.stop()
        if wipe:
            self._ovs.ofctl("del-flows", _OURS)
        # The switch would back off for up to 8 s, but it calls a new target at once.
        run("ovs-vsctl", "set", "controller", _OURS, 'target="tcp:127.0.0.1:6652"')
        self.daemon.start()
        wait_for("the controller", lambda: self.daemon.has_said("shunts restored"), _TIMEOUT)
        run("ovs-vsctl", "set", "controller", _OURS, 'target="tcp:127.0.0.1:6653"')
        seconds = self.until_reconciled()
        if (held := len(_shunt_entries(self._ovs, _OURS))) != ENTRIES_PER_SHUNT * live:
            raise LabError(f"after a restart with {live} shunts, the switch has {held} entries")
        return seconds

    def until_reconciled(self) -> float:
        """The seconds that it took, by the controller's log."""
        daemon = self.daemon

        def done() -> bool:
            return daemon.has_said(": added")

        # A start with many shunts may take longer than `wait_until` allows.
        wait_for("the controller", lambda: done() or daemon.process.poll() is not None, _TIMEOUT)
        daemon.wait_until("the table to be reconciled", done)
        began, ended = (
            datetime.fromisoformat(re.findall(rf"(?m)^(\S+ \S+) .*{text}", self.daemon.output())[0])
            for text in (" connected from ", ": added")
        )
        return (ended - began).total_seconds()

    def peak_memory_mb(self) -> float:
        if self.daemon.process.poll() is None:
            status = Path(f"/proc/{self.daemon.process.pid}/status").read_text()
            self._peak_kb = max(self._peak_kb, int(re.findall(r"VmHWM:\s*(\d+)", status)[0]))
        return self._peak_kb * 1024 / 1e6

    def _request(self, number: int, lifetime: float = LIFETIME) -> m.RequestOp:
        port, remote = flow_of(number)
        ends = {"orig_h": LOCAL_HOST, "orig_p": port, "resp_h": remote, "resp_p": REMOTE_PORT}
        shunt = m.ShuntRequest(
            action=m.Action.BYPASS,
            match=m.Flow.model_validate({"proto": "tcp", **ends}),
            lifetime=lifetime,
            idle_timeout=LIFETIME,
        )
        self._ids += 1
        return m.RequestOp(id=f"shunt-{self._ids}", shunt=shunt)

    @asynccontextmanager
    async def _stream(self) -> AsyncIterator[Stream]:
        async with asyncio.timeout(_TIMEOUT), self._client.stream() as stream:
            await stream.receive()
            yield stream


async def perform(stream: Stream, ops: Iterable[m.RequestOp | m.RevokeOp]) -> float:
    """The seconds from the first operation until the last is confirmed."""
    began, waiting = time.perf_counter(), 0
    for op in ops:
        await stream.send(op)
        if (waiting := waiting + 1) == IN_FLIGHT:
            await _confirmed(stream)
            waiting -= 1
    for _ in range(waiting):
        await _confirmed(stream)
    return time.perf_counter() - began


async def _confirmed(stream: Stream) -> m.Outcome:
    event = await stream.receive()
    if not isinstance(event, m.Outcome) or not event.confirmed:
        raise LabError(f"the controller did not confirm an operation: {event}")
    return event


class _PlainApp:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin is not None
        assert process.stdout is not None
        self._orders, self._answers = process.stdin, process.stdout

    async def obey(self, verb: str, numbers: range) -> float:
        self._orders.write(f"{verb} {numbers.start} {len(numbers)}\n".encode())
        return float(await self.answer())

    async def answer(self) -> bytes:
        if not (line := await asyncio.wait_for(self._answers.readline(), _TIMEOUT)):
            raise LabError("the baseline's os-ken application has ended")
        return line


@asynccontextmanager
async def _plain_app() -> AsyncIterator[_PlainApp]:
    pipe = asyncio.subprocess.PIPE
    # Linux shares processors out by session, and the controller has its own too.
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", plain_app.__name__, stdin=pipe, stdout=pipe, start_new_session=True
    )
    try:
        yield _PlainApp(process)
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()
