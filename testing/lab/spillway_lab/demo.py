"""Copy one file that the policy allows and one that it does not, and report what happened."""

import time
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Table
from rich.text import Text

from spillway.api.values import printable
from spillway_lab import gridftp
from spillway_lab.detectors import Netfilter, Zeek
from spillway_lab.encrypted import Encrypted
from spillway_lab.lab import ALLOWED, DOWNLOADS, OTHER, Lab
from spillway_lab.requirements import LabError
from spillway_lab.zeek_logs import Row

FILE_BYTES = 100_000_000
_COPY_TIMEOUT = 45.0
_STREAMS = "2"


@dataclass(frozen=True)
class Transfer:
    mbps: float
    firewall_share: float
    checksum_ok: bool


@dataclass(frozen=True)
class Result:
    detector: Zeek | Netfilter
    allowed: Transfer
    other: Transfer
    reaction_ms: float
    rows: list[Row]

    @property
    def checksum_ok(self) -> bool:
        return self.allowed.checksum_ok and self.other.checksum_ok


def run(lab: Lab, console: Console, encrypted: Encrypted | None = None) -> Result:
    detector = encrypted or (Netfilter(lab) if lab.settings.netfilter else Zeek(lab))
    files = {"allowed by policy": ALLOWED / "genome.bam", "not allowed": OTHER / "payroll.db"}
    columns = TextColumn("{task.description}"), BarColumn(), TextColumn("{task.fields[rate]}")
    with Progress(*columns, console=console) as progress:
        allowed, other = (
            _copy(lab, encrypted or lab, path, ports, label, progress)
            for (label, path), ports in zip(files.items(), detector.ports, strict=True)
        )
    return Result(detector, allowed, other, *detector.summary())


def _copy(
    lab: Lab, client: Lab | Encrypted, source: Path, ports: str, label: str, progress: Progress
) -> Transfer:
    gridftp.make_file(source, FILE_BYTES)
    target = DOWNLOADS / source.name
    task = progress.add_task(
        f"{source.parent.name}/{source.name} ({label})", total=FILE_BYTES, rate=""
    )
    before = lab.network.firewall_bytes()
    copy = client.download(source, "-p", _STREAMS, ports=ports)
    while True:
        done = copy.done()
        size = target.stat().st_size if target.exists() else 0
        mbps = size * 8 / copy.seconds / 1e6
        progress.update(task, completed=size, rate=f"{mbps:5.0f} Mb/s")
        if done:
            break
        if copy.seconds > _COPY_TIMEOUT:
            raise LabError(f"{source.name} was not copied within {_COPY_TIMEOUT:g} s")
        time.sleep(0.02)
    share = (lab.network.firewall_bytes() - before) / FILE_BYTES
    return Transfer(mbps, share, gridftp.same_checksum(source, target))


def as_json(lab: Lab, result: Result) -> dict[str, object]:
    return {
        "detector": result.detector.name,
        "firewall_mbps": round(result.other.mbps, 1),
        "bypass_mbps": round(result.allowed.mbps, 1),
        "reaction_ms": round(result.reaction_ms, 2),
        "checksum_ok": result.checksum_ok,
        "firewall_share": round(result.allowed.firewall_share, 5),
        "topology": lab.settings.topology,
        "early_bypass": lab.settings.early_bypass,
        "emulated": {"firewall_mbps": lab.settings.firewall_mbps, "rtt_ms": lab.settings.rtt_ms},
        "log": result.rows,
    }


def show(lab: Lab, result: Result, console: Console) -> None:
    table = Table(box=None, pad_edge=False)
    for heading in ("status", "data connection", "file", "detail"):
        table.add_column(heading, overflow="fold")
    for row in result.rows:
        ends = f"{row['orig_h']}:{row.get('orig_p', '*')} > {row['resp_h']}:{row['resp_p']}"
        counted = f"{row['bytes']:,} bytes" if "bytes" in row else ""
        detail = counted or row.get("reason") or f"{row['action']} by {row['policy']}"
        cells = row["status"], ends, Path(row.get("path", "")).name, detail
        table.add_row(*(Text(printable(cell)) for cell in cells))
    console.print(f"\n[bold]{result.detector.title}[/]", table, sep="\n")

    allowed, other = result.allowed, result.other
    cause = "log record" if isinstance(result.detector, Encrypted) else "packet"
    gain = allowed.mbps / other.mbps
    console.print(
        f"\nThrough the firewall  {other.mbps:6.0f} Mb/s",
        f"Around it             {allowed.mbps:6.0f} Mb/s, {gain:.1f} times as fast",
        f"Seen by the firewall  {allowed.firewall_share:6.2%} of the allowed file",
        f"Reaction              {result.reaction_ms:6.1f} ms from {cause} to confirmed bypass",
        f"Checksums             {'both match' if result.checksum_ok else '[red]DO NOT MATCH[/]'}",
        f"\nThe firewall's {lab.settings.firewall_mbps:g} Mb/s and the WAN's "
        f"{lab.settings.rtt_ms:g} ms round trip are emulated.",
        sep="\n",
        highlight=False,
    )
