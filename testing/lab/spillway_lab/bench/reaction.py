"""`spillway bench reaction` times a bypass, from the deciding packet to the confirmation.

Real GridFTP transfers alternate between two hosts, so that both methods meet the same load on the
machine. The lab's Zeek sees the transfer node's traffic, and asks through the bridge. A second Zeek
sees the campus host's traffic, and runs curl.
"""

import asyncio
import shutil
import socket
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from itertools import cycle, pairwise
from pathlib import Path
from statistics import median
from typing import NamedTuple

import click
from os_ken.ofproto import ofproto_v1_3 as ofp

from spillway.api.client import DEFAULT_URL, Client
from spillway.api.messages import DEFAULT_PORT, Flow, ShuntView
from spillway.backends.openflow.codec import ERROR, Framer, hello
from spillway.backends.openflow.entries import Entry, Match
from spillway.backends.openflow.v1_3 import OpenFlow13
from spillway.cli.common import json_option, print_json
from spillway_lab import gridftp
from spillway_lab.bench import common
from spillway_lab.bench.capture import Capture, Segment
from spillway_lab.bench.common import Spread, percentile, progress
from spillway_lab.lab import ALLOWED, DOWNLOADS, FOLDER, HERE, Lab, Settings, running
from spillway_lab.network import BRIDGE, CAMPUS, DTN, Host
from spillway_lab.processes import Daemon
from spillway_lab.requirements import LabError, find_zeek

STAGES = "zeek", "bridge", "controller", "switch"
BASELINE_STAGES = "zeek_and_curl", "controller", "switch"

_FILE = ALLOWED / "sample"
_FILE_BYTES = 250_000
_ZEEK_PORT, _OPENFLOW_PORT = 27750, 6653
# These ports are below the ones that the kernel gives to control channels.
_DATA_PORTS = range(20_000, 30_000)
# A request is longer than this, and a ping or a load report is shorter.
_REQUEST_BYTES = 200
_TIMEOUT = 30.0

SegmentTest = Callable[[Segment], bool]

_NAMES = {"": "Spillway", "baseline_": "Zeek runs curl", "floor_": "A bare flow change"}


class Trial(NamedTuple):
    """The milliseconds of each stage with both methods, and those of a bare flow change."""

    ours: tuple[float, ...]
    baseline: tuple[float, ...]
    floor: float


def measure(repeats: int, transfers: int) -> list[list[Trial]]:
    """Return the trials of each run. Every transfer counts, even the first after the start."""
    if shutil.which("curl") is None:
        raise LabError("the baseline needs another program: apt-get install curl")
    find_zeek()
    # The agent is off: it takes no part, and at a real border it runs on the firewall's processors.
    # The baseline's Zeek reads sensor-b, and asks for the campus host as the same client. The
    # bypass is early, because only that can follow the command at once.
    both = {"local_nets": [DTN.ipv4, CAMPUS.ipv4]}
    settings = Settings(agent=False, early_bypass=True, second_sensor=True, zeek_keys=both)
    with running(settings) as lab:
        gridftp.make_file(_FILE, _FILE_BYTES)
        _start_baseline(lab)
        return asyncio.run(_measure(lab, repeats, transfers))


def _start_baseline(lab: Lab) -> None:
    (folder := FOLDER / "baseline").mkdir()
    (folder / "spillway").symlink_to(FOLDER / "spillway")
    (folder / "headers").write_text(f"Authorization: Bearer {_token()}\n")
    lab.keep(gridftp.start_server(folder, CAMPUS))
    scripts = HERE / "sensor.zeek", Path(__file__).with_name("by_curl.zeek")
    command = find_zeek(), "--no-checksums", "-i", "sensor-b", *scripts
    zeek = lab.keep(Daemon(folder / "zeek.log", command))
    zeek.wait_until("the baseline's Zeek to listen", lambda: zeek.has_said("listening on"))


def _token() -> str:
    return (FOLDER / "zeek.token").read_text().strip()


async def _measure(lab: Lab, repeats: int, transfers: int) -> list[list[Trial]]:
    async with Client(DEFAULT_URL, _token()) as client:
        with ExitStack() as stack:
            bench, runs = _Bench(lab, client, stack), []
            for repeat in range(1, repeats + 1):
                progress(f"{transfers} transfers each way, run {repeat} of {repeats}")
                runs.append([await bench.trial() for _ in range(transfers)])
            return runs


class _Bench:
    def __init__(self, lab: Lab, client: Client, stack: ExitStack) -> None:
        self._lab = lab
        self._client = client
        self._ports = cycle(_DATA_PORTS)
        self._loopback, self._ours, self._theirs = (
            stack.enter_context(closing(Capture(name))) for name in ("lo", "sensor-a", "sensor-b")
        )
        self._floor = stack.enter_context(closing(_BareFlowMod()))

    async def trial(self) -> Trial:
        return Trial(
            await self._time(DTN, self._ours, (_is_event, _is_request, _is_addition)),
            await self._time(CAMPUS, self._theirs, (_is_put, _is_addition)),
            self._floor.time(),
        )

    async def _time(
        self, host: Host, sensor: Capture, tests: Iterable[SegmentTest]
    ) -> tuple[float, ...]:
        # Each transfer gets a new port, because Zeek remembers a port for some seconds.
        port = next(self._ports)
        url = f"ftp://{host.ipv4}:{gridftp.PORT}{_FILE}"
        copy = self._lab.copy("-p", "1", url, f"file://{DOWNLOADS}/", ports=f"{port},{port}")
        copy.wait(_TIMEOUT)
        shunt = await self._bypass(port)
        # The port has been announced by then, so the file's name is the last fact to come.
        times = [_first(sensor.take(), _is_command, 0.0)]
        segments = self._loopback.take()
        for test in tests:
            times.append(_first(segments, test, times[-1]))
        if host is CAMPUS:
            # The baseline's Zeek never takes a bypass back.
            await self._client.revoke(shunt.id)
        return tuple(1000 * (b - a) for a, b in pairwise([*times, shunt.installed_at]))

    async def _bypass(self, port: int) -> ShuntView:
        deadline = time.monotonic() + _TIMEOUT
        while time.monotonic() < deadline:
            for shunt in await self._client.shunts():
                if isinstance(shunt.match, Flow) and shunt.match.resp_p == port:
                    return shunt
            await asyncio.sleep(0.02)
        output = self._lab.controller.output()[-1000:]
        raise LabError(f"a transfer got no bypass. The controller says:\n{output}")


def _first(segments: list[Segment], test: SegmentTest, after: float) -> float:
    for segment in segments:
        if segment.at >= after and test(segment):
            return segment.at
    raise LabError(f"a bypass was installed, but no packet on the wire passes {test.__name__}")


def _is_command(segment: Segment) -> bool:
    return segment.dst_port == gridftp.PORT and segment.payload.startswith(b"RETR ")


def _is_event(segment: Segment) -> bool:
    return segment.src_port == _ZEEK_PORT and b"request_v2" in segment.payload


def _is_request(segment: Segment) -> bool:
    # A WebSocket client masks its payload, so a request is recognised by its size.
    return segment.dst_port == DEFAULT_PORT and len(segment.payload) > _REQUEST_BYTES


def _is_put(segment: Segment) -> bool:
    return segment.dst_port == DEFAULT_PORT and segment.payload.startswith(b"PUT ")


def _is_addition(segment: Segment) -> bool:
    kind_and_command = segment.payload[1:2] + segment.payload[25:26]
    adds = kind_and_command == bytes([ofp.OFPT_FLOW_MOD, ofp.OFPFC_ADD])
    return segment.src_port == _OPENFLOW_PORT and adds


class _BareFlowMod:
    """Times one entry and a barrier, encoded beforehand, on a blocking socket to the switch."""

    def __init__(self) -> None:
        dialect, entry = OpenFlow13(), Entry(1, Match(in_port=999), ())
        self._add = dialect.add(1, entry, 0) + dialect.barrier(2)
        self._delete = dialect.delete(3, entry.cookie, entry.place) + dialect.barrier(4)
        self._framer = Framer()
        self._framer.version = dialect.version
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(_TIMEOUT)
        self._socket.connect(f"/run/openvswitch/{BRIDGE}.mgmt")
        self._exchange(hello([dialect.version]) + self._delete)

    def close(self) -> None:
        self._socket.close()

    def time(self) -> float:
        began = time.perf_counter()
        self._exchange(self._add)
        seconds = time.perf_counter() - began
        self._exchange(self._delete)
        return 1000 * seconds

    def _exchange(self, messages: bytes) -> None:
        self._socket.sendall(messages)
        while data := self._socket.recv(65536):
            kinds = [message.kind for message in self._framer.feed(data)]
            if ERROR in kinds:
                break
            if ofp.OFPT_BARRIER_REPLY in kinds:
                return
        raise LabError("the switch did not take a bare flow change")


def _totals(trials: list[Trial]) -> dict[str, list[float]]:
    """Return each method's total times, keyed by the prefix of its JSON keys."""
    return {
        "": [sum(trial.ours) for trial in trials],
        "baseline_": [sum(trial.baseline) for trial in trials],
        "floor_": [trial.floor for trial in trials],
    }


def _medians(stages: tuple[str, ...], times: list[tuple[float, ...]]) -> dict[str, float]:
    return {stage: round(median(t[n] for t in times), 2) for n, stage in enumerate(stages)}


@click.command()
@common.quick_option
@common.repeats_option
@common.plot_option
@json_option
def reaction(quick: bool, repeats: int | None, plot: Path | None, as_json: bool) -> None:
    """Time bypasses from the deciding packet, beside a Zeek that runs curl for each."""
    with common.sandboxed():
        runs = measure(repeats or (2 if quick else 5), 10 if quick else 100)
    trials = [trial for run in runs for trial in run]
    totals = _totals(trials)
    spreads = {way: Spread.of(median(_totals(run)[way]) for run in runs) for way in totals}
    stages = {
        "": _medians(STAGES, [trial.ours for trial in trials]),
        "baseline_": _medians(BASELINE_STAGES, [trial.baseline for trial in trials]),
    }
    share = median(totals[""]) / median(totals["baseline_"])
    if as_json:
        result: dict[str, object] = {"transfers": len(trials), "repeats": len(runs)}
        for way, times in totals.items():
            result[f"{way}p50_ms"] = round(median(times), 2)
            result[f"{way}p99_ms"] = round(percentile(times, 99), 2)
            result[f"{way}first_ms"] = round(times[0], 2)
            result[f"{way}p50_of_runs_ms"] = spreads[way].as_json(2)
        result |= {f"{way}stages_ms": each for way, each in stages.items()}
        print_json(result | {"over_baseline": round(share, 3)})
    else:
        common.print_markdown(
            ["Milliseconds", "Median", "Medians of the runs", "p99", "First", "Medians by stage"],
            (
                (
                    _NAMES[way],
                    f"{median(times):.2f}",
                    f"{spreads[way].low:.2f}\N{EN DASH}{spreads[way].high:.2f}",
                    f"{percentile(times, 99):.2f}",
                    f"{times[0]:.2f}",
                    ", ".join(f"{s.replace('_', ' ')} {t}" for s, t in stages.get(way, {}).items()),
                )
                for way, times in totals.items()
            ),
        )
        click.echo(
            f"\nFrom the deciding packet to the switch's confirmation, over {len(trials)} GridFTP "
            f"transfers each.\nSpillway takes {share:.2f} of the baseline's time."
        )
    if plot:
        _draw(totals, plot)


def _draw(totals: dict[str, list[float]], path: Path) -> None:
    with common.drawing(path, 7, 3.5) as figure:
        axes = figure.subplots()
        for way, times in totals.items():
            axes.ecdf(times, label=_NAMES[way])
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set(xlabel="Milliseconds to the switch's confirmation", ylabel="Share of transfers")
        axes.grid(alpha=0.3, which="both")
        figure.legend(loc="outside upper center", ncols=len(totals), frameon=False)
