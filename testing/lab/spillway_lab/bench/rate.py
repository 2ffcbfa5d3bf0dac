"""`spillway bench rate` counts confirmed, stored shunts a second, with many shunts live.

The baseline is a plain os-ken application. Each of the two has a bridge of its own, which is empty
while the other is measured. The reason is that whenever a table changes, Open vSwitch visits every
entry with a timeout, on all of its bridges.
"""

import asyncio
import re
import sys
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from datetime import datetime
from pathlib import Path
from statistics import harmonic_mean, median
from tempfile import TemporaryDirectory
from typing import NamedTuple

import click

from spillway.api import messages as m
from spillway.api.client import DEFAULT_URL, Client, Stream, Unreachable
from spillway.cli.common import json_option, print_json
from spillway_lab.bench import baseline_app, common
from spillway_lab.bench.baseline_app import IN_FLIGHT, LIFETIME, LOCAL_HOST, REMOTE_PORT, flow_of
from spillway_lab.bench.common import Spread, percentile, progress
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
    # This many shunts are added, and timed, on top of those that are live.
    batch: int
    probe_seconds: float
    # The slower measurements are repeated this often.
    restarts: int


# The probe outlasts the longest pause between two readings of the table, which is 10 s.
_FULL = Plan(sizes=(1000, 10_000), repeats=7, batch=1000, probe_seconds=13, restarts=3)
_QUICK = Plan(sizes=(100, 1000), repeats=3, batch=300, probe_seconds=1.5, restarts=1)


class Level(NamedTuple):
    """The measurements for one number of live shunts."""

    live: int
    shunts_per_s: list[float]
    baseline_shunts_per_s: list[float]
    # These are the rates at which a batch with one deadline ends.
    ends_per_s: list[float]
    # These are the times of single requests and revokes, while the controller reads counters.
    answers_ms: list[float]
    # These time the switch's connection until its table is right, starting with a complete table
    # and with an empty one.
    reconcile_s: list[float]
    refill_s: list[float]
    # This is the controller's peak memory so far.
    memory_mb: float


def measure(plan: Plan) -> list[Level]:
    try:
        return asyncio.run(_measure(plan))
    except (Unreachable, TimeoutError) as error:
        raise LabError(f"the benchmark broke off: {error or 'no answer in time'}") from None


async def _measure(plan: Plan) -> list[Level]:
    async with AsyncExitStack() as stack:
        # The sandbox's /run is in memory, and the store must be measured on a real disk.
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="spillway-", dir="/var/tmp")))
        ovs = OpenVSwitch(folder)
        stack.callback(ovs.stop)
        ours = _Controller(
            folder, ovs, await stack.enter_async_context(Client(DEFAULT_URL, _TOKEN))
        )
        stack.callback(ours.daemon.stop)
        theirs = await stack.enter_async_context(_baseline_app())
        ovs.add_bridge(_OURS, 1, {}, "127.0.0.1:6653")
        ovs.add_bridge(_THEIRS, 2, {}, f"127.0.0.1:{baseline_app.OPENFLOW_PORT}")
        await theirs.answer()
        ours.until_reconciled()
        levels = []
        for before, live in zip((0, *plan.sizes), plan.sizes, strict=False):
            progress(f"filling the table to {live:,} shunts")
            await ours.add(range(before, live))
            levels.append(await _level(plan, live, ovs, ours, theirs))
        return levels


async def _level(
    plan: Plan, live: int, ovs: OpenVSwitch, ours: "_Controller", theirs: "_BaselineApp"
) -> Level:
    rates, baseline_rates, batch = [], [], range(live, live + plan.batch)
    progress(f"{plan.repeats} batches of {plan.batch:,} more shunts, with {live:,} live")
    for _ in range(plan.repeats):
        rates.append(plan.batch / await ours.add(batch))
        await ours.revoke_batch()
    progress(f"{plan.restarts} batches that share a deadline, with {live:,} live")
    lifetime = 2 * plan.batch / min(rates) + 1
    ends = [plan.batch / await ours.expire(batch, lifetime) for _ in range(plan.restarts)]
    progress(f"lone requests with {live:,} live")
    answers = await ours.probe(live, plan.probe_seconds)
    progress("the same batches from the baseline")
    # Stop the controller, so that its reading of counters does not slow the baseline's switch.
    ours.stop()
    our_entries = _shunt_entries(ovs, _OURS)
    ovs.ofctl("del-flows", _OURS)
    await theirs.perform("add", range(live))
    _check_same_entries(our_entries, _shunt_entries(ovs, _THEIRS), live)
    for _ in range(plan.repeats):
        baseline_rates.append(plan.batch / await theirs.perform("add", batch))
        await theirs.perform("delete", batch)
    ovs.ofctl("del-flows", _THEIRS)
    progress(f"reconciling {live:,} shunts")
    refills = [ours.restart(live, wipe=True) for _ in range(plan.restarts)]
    reconciles = [ours.restart(live, wipe=False) for _ in range(plan.restarts)]
    memory = ours.peak_memory_mb()
    return Level(live, rates, baseline_rates, ends, answers, reconciles, refills, memory)


def _shunt_entries(ovs: OpenVSwitch, bridge: str) -> set[str]:
    """Return the shunts' entries as the switch lists them, without cookies and timeouts."""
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

    async def revoke_batch(self) -> None:
        async with self._stream() as stream:
            await perform(stream, [m.RevokeOp(id=each) for each in self._latest])

    async def expire(self, numbers: range, lifetime: float) -> float:
        """Return the seconds from a shared deadline until all ends are confirmed and done."""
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
        if (found := len(_shunt_entries(self._ovs, _OURS))) != ENTRIES_PER_SHUNT * live:
            raise LabError(f"after a restart with {live} shunts, the switch has {found} entries")
        return seconds

    def until_reconciled(self) -> float:
        """Wait until the table is reconciled, and return the seconds that the log shows for it."""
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
    """Send the operations, and return the seconds until the last is confirmed."""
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


class _BaselineApp:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin is not None
        assert process.stdout is not None
        self._commands, self._answers = process.stdin, process.stdout

    async def perform(self, verb: str, numbers: range) -> float:
        self._commands.write(f"{verb} {numbers.start} {len(numbers)}\n".encode())
        return float(await self.answer())

    async def answer(self) -> bytes:
        if not (line := await asyncio.wait_for(self._answers.readline(), _TIMEOUT)):
            raise LabError("the baseline's os-ken application has ended")
        return line


@asynccontextmanager
async def _baseline_app() -> AsyncIterator[_BaselineApp]:
    pipe = asyncio.subprocess.PIPE
    # Linux shares processors out by session, and the controller has its own too.
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", baseline_app.__name__, stdin=pipe, stdout=pipe, start_new_session=True
    )
    try:
        yield _BaselineApp(process)
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


@click.command()
@common.quick_option
@common.repeats_option
@common.plot_option
@json_option
def rate(quick: bool, repeats: int | None, plot: Path | None, as_json: bool) -> None:
    """Count confirmed, stored shunts a second, beside a plain os-ken application."""
    plan = _QUICK if quick else _FULL
    with common.sandboxed():
        levels = measure(plan._replace(repeats=repeats or plan.repeats))
    # The growth uses all batches, because a median could omit those that met a counter reading.
    growth = harmonic_mean(levels[0].shunts_per_s) / harmonic_mean(levels[-1].shunts_per_s)
    if as_json:
        print_json(
            {
                "shunts_per_s": round(median(levels[-1].shunts_per_s)),
                "baseline_shunts_per_s": round(median(levels[-1].baseline_shunts_per_s)),
                "ends_per_s": round(median(levels[-1].ends_per_s)),
                "cost_growth": round(growth, 2),
                "memory_mb": round(levels[-1].memory_mb),
                "slowest_answer_ms": round(max(max(level.answers_ms) for level in levels), 1),
                "levels": [_as_json(level) for level in levels],
            }
        )
    else:
        columns = [_column(level) for level in levels]
        common.print_markdown(
            ["Live shunts", *(f"{level.live:,}" for level in levels)],
            ([name, *(column[name] for column in columns)] for name in columns[0]),
        )
        click.echo(
            f"\nMedians, with the least and the greatest. A shunt has {ENTRIES_PER_SHUNT} entries."
            f"\nWith {levels[-1].live:,} live, each costs {growth:.2f} times what it does with "
            f"{levels[0].live:,}."
        )
    if plot:
        _draw(levels, plot)


def _as_json(level: Level) -> dict[str, object]:
    rates = "shunts_per_s", "baseline_shunts_per_s", "ends_per_s"
    repeated = *rates, "answers_ms", "reconcile_s", "refill_s"
    return {
        "live": level.live,
        **{name: Spread.of(getattr(level, name)).as_json() for name in repeated},
        "answers_p99_ms": round(percentile(level.answers_ms, 99), 2),
        "memory_mb": round(level.memory_mb),
    }


def _column(level: Level) -> dict[str, str]:
    return {
        "Confirmed, stored shunts a second": f"{Spread.of(level.shunts_per_s):,.0f}",
        "The plain os-ken application": f"{Spread.of(level.baseline_shunts_per_s):,.0f}",
        "Ends a second, at one deadline": f"{Spread.of(level.ends_per_s):,.0f}",
        "A lone request or revoke, ms": f"{Spread.of(level.answers_ms):.1f}",
        "The same, p99": f"{percentile(level.answers_ms, 99):.1f}",
        "Reconciling a whole table, s": f"{Spread.of(level.reconcile_s):.2f}",
        "Reconciling an empty table, s": f"{Spread.of(level.refill_s):.2f}",
        "The controller's peak memory, MB": f"{level.memory_mb:.0f}",
    }


def _draw(levels: list[Level], path: Path) -> None:
    with common.drawing(path, 8, 3.5) as figure:
        rates, answers = figure.subplots(1, 2)
        for shift, name, series in (
            (-0.2, "Spillway", [level.shunts_per_s for level in levels]),
            (0.2, "Plain os-ken", [level.baseline_shunts_per_s for level in levels]),
        ):
            spreads = [Spread.of(values) for values in series]
            whiskers = [[s.median - s.low for s in spreads], [s.high - s.median for s in spreads]]
            places = [number + shift for number in range(len(levels))]
            rates.bar(places, [s.median for s in spreads], 0.4, yerr=whiskers, label=name)
        rates.set_xticks(range(len(levels)), [f"{level.live:,} live" for level in levels])
        rates.set(ylabel="Shunts a second")
        rates.margins(y=0.2)
        rates.legend(ncols=2, frameon=False)
        for level in levels:
            answers.ecdf(level.answers_ms, complementary=True, label=f"{level.live:,} live")
        answers.set(xlabel="A lone request, ms", ylabel="Share that took longer", yscale="log")
        answers.legend(frameon=False)
