"""Cut a firewall's cable in the middle of a transfer, and report what happened."""

import time
from contextlib import ExitStack
from typing import NamedTuple

from rich.console import Console

from spillway_lab import gridftp, member_faults
from spillway_lab.lab import DOWNLOADS, OTHER, Lab, Settings
from spillway_lab.processes import wait_for
from spillway_lab.traffic import OpenConnections, UdpStream, member_serving

SETTINGS = Settings(zeek=False, members=3)
_CONNECTIONS = 200
_FILE_BYTES = 40_000_000


class Result(NamedTuple):
    connections: int
    survived: int
    gap_ms: float
    checksum_ok: bool


def run(lab: Lab, console: Console) -> Result:
    source, stream = gridftp.make_file(OTHER / "survey.fits", _FILE_BYTES), UdpStream()
    target, victim = DOWNLOADS / source.name, member_serving(lab)
    _show_members(lab, console)
    with OpenConnections(_CONNECTIONS) as opened, ExitStack() as faults:
        console.print(
            f"\n{_CONNECTIONS} connections are open. A GridFTP transfer crosses {victim.name}."
        )
        copy = lab.download(source, "-p", "2")
        wait_for(
            "the transfer",
            lambda: copy.done() or (target.exists() and target.stat().st_size > _FILE_BYTES / 4),
        )
        with stream.running():
            console.print(f"Cutting {victim.name}'s link to the WAN.\n")
            time.sleep(0.5)
            faults.enter_context(member_faults.link_cut(victim))
            time.sleep(1)
        _show_members(lab, console)
        copy.wait()
        survived = len(opened.alive())
    return Result(
        _CONNECTIONS, survived, round(stream.gap_ms, 1), gridftp.same_checksum(source, target)
    )


def show(result: Result, console: Console) -> None:
    console.print(
        f"\nConnections alive  {result.survived} of {result.connections}",
        f"Longest gap        {result.gap_ms} ms, in a stream of one datagram each millisecond",
        f"Checksum           {'matches' if result.checksum_ok else '[red]DOES NOT MATCH[/]'}",
        f"\nEach firewall's {SETTINGS.firewall_mbps:g} Mb/s and the WAN's "
        f"{SETTINGS.rtt_ms:g} ms round trip are emulated.",
        sep="\n",
        highlight=False,
    )


def _show_members(lab: Lab, console: Console) -> None:
    for member in lab.cluster().members:
        line = f"  {member.name}  {member.state:8} {member.share:4.0%} of the local addresses"
        console.print(line, highlight=False)
