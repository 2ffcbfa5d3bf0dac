"""Run one tool and then its forbidden twin in a lab of their own, and count at the firewall."""

import filecmp
import json
from pathlib import Path
from typing import NamedTuple

from spillway_lab import gridftp, small_flows
from spillway_lab.bench.coverage.tools import OBJECT_BYTES, SERVER_PORTS, Fetch, Tool
from spillway_lab.bench.testbed import has_finished
from spillway_lab.lab import ALLOWED, DOWNLOADS, OTHER, Lab, Settings, running, zeek_examples
from spillway_lab.network import DTN, REMOTE
from spillway_lab.processes import run, wait_for
from spillway_lab.requirements import LabError

RTT_MS = 7.0
_TIMEOUT = 900
# This counts the IP bytes that reach a host from the other, as the firewall's own counter does.
_ARRIVALS = """table ip arrivals {{
    counter bytes_in {{}}
    chain prerouting {{
        type filter hook prerouting priority raw
        ip saddr {} counter name bytes_in
    }}
}}"""


class Result(NamedTuple):
    share: float
    bytes: int
    firewall_bytes: int
    shunts: int
    forbidden_bytes: int
    # The bytes that reached either host during the twin, and that the firewall did not count.
    forbidden_bypassed_bytes: int
    forbidden_shunts: int
    small_flows: int
    # The small flows of which Zeek saw every byte.
    small_flows_seen: int


def measure(tool: Tool, size: int, twin_size: int) -> Result:
    # A slow firewall would let fewer bytes through before the shunt, and so flatter the share.
    settings = Settings(policy=zeek_examples() / tool.policy, rtt_ms=RTT_MS, firewall_mbps=None)
    with running(settings) as lab:
        _prepare(lab)
        fetch = tool.serve(lab)
        files = _make_files(ALLOWED, size, tool)
        before = lab.network.firewall_bytes()
        _transfer(lab, fetch, files, allowed=True)
        crossed, shunts = lab.network.firewall_bytes() - before, _shunts(lab)
        # The twin comes second, so that it meets any shunt that the first transfer has left.
        files = _make_files(OTHER, twin_size, tool)
        before, arrived = lab.network.firewall_bytes(), _arrived()
        _transfer(lab, fetch, files, allowed=False)
        arrived = _arrived() - arrived
        bypassed = max(0, arrived - (lab.network.firewall_bytes() - before))
        if arrived < twin_size:
            raise LabError(f"only {arrived} of the twin's {twin_size} bytes were counted")
        return Result(
            share=round(max(0.0, 1 - crossed / size), 5),
            bytes=size,
            firewall_bytes=crossed,
            shunts=shunts,
            forbidden_bytes=twin_size,
            forbidden_bypassed_bytes=bypassed,
            forbidden_shunts=_shunts(lab) - shunts,
            small_flows=small_flows.COUNT,
            small_flows_seen=small_flows.count_whole(lab),
        )


def _prepare(lab: Lab) -> None:
    # A site opens its firewall to its own servers. The twins' ports are open too.
    ports = ", ".join(map(str, SERVER_PORTS))
    rule = f"insert rule inet firewall forward index 1 ct state new tcp dport {{ {ports} }} accept"
    run("nft", rule, host=lab.firewalls[0].name)
    for host, other in ((DTN, REMOTE), (REMOTE, DTN)):
        run("nft", "-f", "-", host=host.name, stdin=_ARRIVALS.format(other.ipv4))


def _make_files(folder: Path, size: int, tool: Tool) -> list[Path]:
    each = OBJECT_BYTES if tool.objects else size
    starts = range(0, size, each)
    return [gridftp.make_file(folder / f"file-{at}", min(each, size - at)) for at in starts]


def _transfer(lab: Lab, fetch: Fetch, files: list[Path], *, allowed: bool) -> None:
    client = fetch(files, allowed)
    if allowed:
        wait_for("a shunt", lambda: has_finished(client) or _shunts(lab), _TIMEOUT)
        small_flows.send()
    wait_for(f"{client.log.stem} to finish", lambda: has_finished(client), _TIMEOUT)
    for file in files:
        if not filecmp.cmp(file, DOWNLOADS / file.name, shallow=False):
            raise LabError(f"{client.log.stem} has damaged {file.name}")
        file.unlink()
        (DOWNLOADS / file.name).unlink()
    closing = "exclude", "time-wait", "exclude", "listening"
    wait_for("the connections to end", lambda: not run("ss", "-Htn", *closing, host=DTN.name))


def _shunts(lab: Lab) -> int:
    return sum(row["status"] == "installed" for row in lab.log())


def _arrived() -> int:
    listings = (
        run("nft", "--json", "list counter ip arrivals bytes_in", host=host.name)
        for host in (DTN, REMOTE)
    )
    return sum(json.loads(each)["nftables"][-1]["counter"]["bytes"] for each in listings)
