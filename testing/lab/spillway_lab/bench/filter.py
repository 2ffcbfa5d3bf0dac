"""`spillway bench filter`: what the XDP filter costs for each packet, and what it saves Zeek."""

import json
import os
import random
import statistics
from collections.abc import Sequence
from contextlib import closing
from ipaddress import ip_address
from pathlib import Path
from time import monotonic
from typing import NamedTuple

import click

from spillway.api.messages import Flow
from spillway.api.sensor import entry_of
from spillway_lab import gridftp
from spillway_lab.bench.common import print_markdown, progress, quick_option, sandboxed
from spillway_lab.demo_sensors import STREAMS, data_connections, seen_bytes
from spillway_lab.frames import frame_of, run_through
from spillway_lab.lab import ALLOWED, DOWNLOADS
from spillway_lab.processes import Daemon
from spillway_lab.requirements import LabError, find_zeek
from spillway_lab.tapped import running_tapped
from spillway_sensor import attachment
from spillway_sensor.libbpf import Program
from spillway_sensor.table import Table

SIZES = 10, 100_000
_FRAME_BYTES = 1514


class PacketCost(NamedTuple):
    """Nanoseconds for each packet. A warm one repeats one flow, and a cold one is a random flow."""

    shunts: int
    dropped_warm_ns: float
    dropped_cold_ns: float
    passed_warm_ns: float
    passed_cold_ns: float


class ZeekCost(NamedTuple):
    zeek_cpu_s: float
    # The controller, the bridge and the agent together.
    spillway_cpu_s: float
    # The share of the tap's bytes that conn.log says that Zeek has read.
    read_share: float
    seconds: float


def _flow(number: int) -> Flow:
    ends = {"orig_h": ip_address("10.0.0.0") + number, "resp_h": ip_address("192.0.2.10")}
    return Flow.model_validate(ends | {"proto": "tcp", "orig_p": 40000, "resp_p": 443, "vlan": 0})


def _time(
    program: Program, numbers: Sequence[int], samples: int, *, dropped: bool
) -> tuple[float, float]:
    chosen = random.Random(0).choices(numbers, k=samples)
    frames = [frame_of(_flow(number), _FRAME_BYTES) for number in chosen]
    cold = [run_through(program, frame) for frame in frames]
    warm = [run_through(program, frame, 10_000) for frame in frames[: samples // 200]]
    if any(run.dropped != dropped for run in (*warm, *cold)):
        raise LabError("the filter has given a wrong verdict")
    times = ([run.nanoseconds for run in runs] for runs in (warm, cold))
    return statistics.median(next(times)), statistics.median(next(times))


def packet_cost(shunts: int, samples: int) -> PacketCost:
    with closing(attachment.load()) as program:
        table, deadline = Table(program.maps), monotonic() + 3600
        for number in range(shunts):
            # Every other shunt is a service's, which is found by a second lookup.
            flow = _flow(number).model_copy(update={"orig_p": None} if number % 2 else {})
            table.put(bytes.fromhex(entry_of(flow)), deadline)
        dropped = _time(program, range(shunts), samples, dropped=True)
        passed = _time(program, range(shunts, 2**24), samples, dropped=False)
    return PacketCost(shunts, *dropped, *passed)


def _cpu_seconds(daemons: Sequence[Daemon]) -> float:
    stats = (Path(f"/proc/{each.process.pid}/stat").read_text() for each in daemons)
    ticks = sum(int(t) for stat in stats for t in stat.rpartition(")")[2].split()[11:13])
    return ticks / os.sysconf("SC_CLK_TCK")


def zeek_cost(size: int, *, filtered: bool) -> ZeekCost:
    """Measure one transfer, until conn.log has it. Without the filter, Zeek has no package."""
    with running_tapped(spillway=filtered) as lab:
        if not filtered:
            lab.start_zeek()
            lab.wait_for_zeek()
        others = [lab.controller, lab.bridge, lab.agent] if filtered else []
        source = gridftp.make_file(ALLOWED / "file", size)
        before = _cpu_seconds([lab.zeek]), _cpu_seconds(others), monotonic()
        lab.download(source, "-p", str(STREAMS)).wait(600)
        read = seen_bytes(data_connections(lab)) / lab.tapped_bytes()
        after = _cpu_seconds([lab.zeek]), _cpu_seconds(others), monotonic()
        if not gridftp.same_checksum(source, DOWNLOADS / source.name):
            raise LabError("the transfer has damaged its file")
    zeek, spillway, seconds = (round(b - a, 2) for a, b in zip(before, after, strict=True))
    return ZeekCost(zeek, spillway, round(read, 5), seconds)


@click.command("filter")
@quick_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def filter_(quick: bool, as_json: bool) -> None:
    """Time the XDP filter for each packet, and Zeek's processor with and without the filter."""
    size, samples = (100_000_000, 2000) if quick else (2_000_000_000, 20_000)
    with sandboxed():
        find_zeek()
        progress("the cost of a packet")
        packets = [packet_cost(shunts, samples) for shunts in SIZES]
        progress("Zeek's processor time")
        zeek = {
            name: zeek_cost(size, filtered=name == "with_filter")
            for name in ("without_filter", "with_filter")
        }
    if as_json:
        found = {name: each._asdict() for name, each in zeek.items()}
        costs = [each._asdict() for each in packets]
        click.echo(json.dumps({"packets": costs, "transfer_bytes": size, **found}, indent=2))
        return
    kinds = "dropped, warm", "dropped, cold", "passed, warm", "passed, cold"
    rows = ((f"{shunts:,}", *(f"{ns:g} ns" for ns in rest)) for shunts, *rest in packets)
    print_markdown(["Shunts", *map(str.capitalize, kinds)], rows)
    click.echo()
    print_markdown(
        ["", "Zeek's processor time", "Spillway's programs", "Read by Zeek", "Over"],
        (
            (name.replace("_", " the ").capitalize(), f"{z} s", f"{s} s", f"{read:.2%}", f"{t} s")
            for name, (z, s, read, t) in zeek.items()
        ),
    )
