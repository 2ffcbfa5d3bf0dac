"""Kill the leading controller in the middle of a bypassed transfer, and report what happened."""

import asyncio
import time
from contextlib import suppress
from typing import NamedTuple

from rich.console import Console

from spillway.api.client import Client, Unreachable
from spillway.api.messages import Action, Flow, Prefix, Refusal, ShuntRequest
from spillway_lab import gridftp
from spillway_lab.lab import ALLOWED, DOWNLOADS
from spillway_lab.network import DTN, REMOTE
from spillway_lab.processes import run as run_command
from spillway_lab.processes import wait_for
from spillway_lab.requirements import LabError
from spillway_lab.standby import StandbyLab
from spillway_lab.traffic import UdpStream

# At this rate the transfer outlasts the takeover, and leaves the software switch time for probes.
_MBPS, _FILE_BYTES = 100, 120_000_000
_QUEUE_BYTES = 1 << 25
_TAKEOVER_TIMEOUT = 30.0
_NEW_BYPASS = ShuntRequest(
    action=Action.BYPASS,
    match=Flow.model_validate(
        {"proto": "tcp", "orig_h": DTN.ipv4, "orig_p": 1, "resp_h": REMOTE.ipv4, "resp_p": 1}
    ),
)
_BLOCK = ShuntRequest(action=Action.BLOCK, match=Prefix.model_validate({"prefix": "203.0.113.66"}))


class Result(NamedTuple):
    checksum_ok: bool
    sent_packets: int
    lost_packets: int
    takeover_ms: float
    old_leader: str
    new_leader: str
    block_kept: bool
    # The share of the file that crossed the firewall from the kill onwards.
    firewall_share: float

    @property
    def ok(self) -> bool:
        return self.checksum_ok and self.block_kept and not self.lost_packets


def run(lab: StandbyLab, console: Console) -> Result:
    source, probes = gridftp.make_file(ALLOWED / "survey.fits", _FILE_BYTES), UdpStream()
    leader, standby = lab.settled()
    lab.ovs.enlarge_queues(_QUEUE_BYTES)
    shaping = f"qdisc add dev eth0 root tbf rate {_MBPS}mbit burst 64k limit {_QUEUE_BYTES}"
    run_command("tc", *shaping.split(), host=DTN.name)
    if not lab.api(lambda api: api.request("scanner", _BLOCK)).confirmed:
        raise LabError("the leader did not confirm a block")
    copy = lab.download(source, "-p", "2", ports=gridftp.MARKED_PORTS)
    target = DOWNLOADS / source.name
    wait_for("the transfer's bypass", lambda: lab.api(lambda api: api.shunts(action="bypass")))
    wait_for("the transfer", lambda: target.exists() and target.stat().st_size > _FILE_BYTES / 10)
    console.print(f"Controller {leader.name} leads. A GridFTP transfer goes around the firewall.")
    with probes.running():
        before = lab.network.firewall_bytes()
        console.print(f"Killing {leader.name}.")
        killed_at = time.monotonic()
        leader.daemon.stop()
        takeover = lab.api(_first_confirmation) - killed_at
        if copy.done():
            raise LabError("the transfer ended before the takeover, which then shows nothing")
        copy.wait()
    election = lab.status_of(standby).election
    assert election is not None
    return Result(
        checksum_ok=gridftp.same_checksum(source, target),
        sent_packets=probes.sent,
        lost_packets=probes.sent - len(probes.arrivals),
        takeover_ms=round(1000 * takeover, 1),
        old_leader=leader.name,
        new_leader=str(election.leader),
        block_kept=lab.api(lambda api: api.get("scanner")).status == "installed",
        firewall_share=round((lab.network.firewall_bytes() - before) / _FILE_BYTES, 4),
    )


async def _first_confirmation(client: Client) -> float:
    """Ask for a new bypass until a controller confirms it, and return that moment."""
    deadline = time.monotonic() + _TAKEOVER_TIMEOUT
    while time.monotonic() < deadline:
        with suppress(Unreachable, Refusal):
            if (await client.request("after-the-kill", _NEW_BYPASS)).confirmed:
                return time.monotonic()
        await asyncio.sleep(0.01)
    raise LabError(f"no controller took over within {_TAKEOVER_TIMEOUT:g} s")


def show(result: Result, console: Console) -> None:
    console.print(
        f"\nTakeover      {result.takeover_ms:.0f} ms until {result.new_leader} confirmed a bypass",
        f"Lost probes   {result.lost_packets} of {result.sent_packets}, through the firewall",
        f"Firewall      saw {result.firewall_share:.1%} of the file's size from the kill onwards",
        f"Block         {'kept' if result.block_kept else '[red]LOST[/]'}",
        f"Checksum      {'matches' if result.checksum_ok else '[red]DOES NOT MATCH[/]'}",
        f"\nThe transfer node's link is throttled to {_MBPS} Mb/s.",
        sep="\n",
        highlight=False,
    )
