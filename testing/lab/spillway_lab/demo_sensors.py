"""Copy a file past a sensor that has only a tap, and report how much of it Zeek was spared."""

from typing import NamedTuple

from rich.console import Console
from rich.filesize import decimal

from spillway_lab import gridftp, small_flows
from spillway_lab.lab import ALLOWED, DOWNLOADS
from spillway_lab.processes import wait_for
from spillway_lab.tapped import TappedLab
from spillway_lab.zeek_logs import Row

FILE_BYTES = 1_000_000_000
STREAMS = 2
_ETHERNET = 14


class Result(NamedTuple):
    checksum_ok: bool
    removed_share: float
    tapped_bytes: int
    # The bytes that the filter has counted, by spillway.log.
    dropped_bytes: int
    # The bytes of the transfer that Zeek has read, by conn.log.
    zeek_bytes: int
    small_flows: int
    small_flows_whole: int
    log: list[Row]


def data_connections(lab: TappedLab) -> list[Row]:
    """Wait until conn.log has the data connections of one download, and return them."""
    low, high = map(int, gridftp.DATA_PORTS.split(","))

    def rows() -> list[Row] | None:
        found = [row for row in lab.log("conn") if low <= row["id.resp_p"] <= high]
        return found if len(found) >= STREAMS else None

    return wait_for("conn.log to have the transfer", rows, 120)


def seen_bytes(rows: list[Row]) -> int:
    """Return the bytes of the frames that Zeek has read."""
    packets = sum(row["orig_pkts"] + row["resp_pkts"] for row in rows)
    return sum(row["orig_ip_bytes"] + row["resp_ip_bytes"] for row in rows) + _ETHERNET * packets


def run(lab: TappedLab) -> Result:
    source = gridftp.make_file(ALLOWED / "genome.bam", FILE_BYTES)
    before = lab.tapped_bytes()
    copy = lab.download(source, "-p", str(STREAMS))
    wait_for("a shunt", lambda: copy.done() or any(r["status"] == "installed" for r in lab.log()))
    small_flows.send()
    copy.wait(300)
    tapped, seen = lab.tapped_bytes() - before, seen_bytes(data_connections(lab))

    def all_ended() -> bool:
        statuses = [row["status"] for row in lab.log()]
        return statuses.count("ended") >= statuses.count("installed")

    wait_for("the shunts to end", all_ended)
    dropped = sum(row.get("bytes", 0) for row in lab.log() if row["status"] == "ended")
    return Result(
        checksum_ok=gridftp.same_checksum(source, DOWNLOADS / source.name),
        # Either count alone could flatter: Zeek may lose packets, and the filter counts itself.
        removed_share=round(min(dropped, tapped - seen) / tapped, 5),
        tapped_bytes=tapped,
        dropped_bytes=dropped,
        zeek_bytes=seen,
        small_flows=small_flows.COUNT,
        small_flows_whole=small_flows.count_whole(lab),
        log=lab.log(),
    )


def show(result: Result, console: Console) -> None:
    console.print(
        f"On the tap       {decimal(result.tapped_bytes)}",
        f"Read by Zeek     {decimal(result.zeek_bytes)} of the transfer",
        f"Kept from Zeek   {result.removed_share:.2%}",
        f"Small flows      {result.small_flows_whole} of {result.small_flows} whole in conn.log",
        f"Checksum         {'matches' if result.checksum_ok else '[red]DOES NOT MATCH[/]'}",
        "\nThere is no switch, so the transfer's own path is unchanged.",
        sep="\n",
        highlight=False,
    )
