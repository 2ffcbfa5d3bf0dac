"""Configure and run conntrackd."""

import asyncio
import json
import re
import subprocess
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

from spillway.api.firewall import Level
from spillway.api.values import IPAddress, printable
from spillway_firewall import host

GROUP, PORT = "239.255.37.80", 3780
_PATIENCE = 5.0
_BUFFER = 16 * 1024 * 1024
# A close is passed on too, and a half-closed connection may have a long way to go.
_LASTING_STATES = "State Accept { ESTABLISHED CLOSE_WAIT TIME_WAIT CLOSE for TCP }"

# FTFW, which resends what is lost, follows one sequence of messages and so suits only two members.
# The internal cache has a member announce the end only of its own entries, and not of replicas.
_CONFIG = """\
Sync {{
    Mode NOTRACK {{
        DisableExternalCache yes
    }}
    Multicast {{
        IPv4_address {group}
        Group {port}
        IPv4_interface {address}
        Interface {interface}
        SndSocketBuffer {buffer}
        RcvSocketBuffer {buffer}
        Checksum on
    }}
    Options {{
        TCPWindowTracking no
    }}
}}
General {{
    Systemd no
    HashSize 65536
    HashLimit 4194304
    LockFile {folder}/conntrackd.lock
    UNIX {{
        Path {folder}/conntrackd.sock
    }}
    NetlinkBufferSize {buffer}
    NetlinkBufferSizeMaxGrowth {buffer}
    NetlinkOverrunResync no
    Filter From Kernelspace {{
        Address Ignore {{
            {own}
        }}
        {states}
    }}
}}
"""


def own_addresses() -> list[IPAddress]:
    listing = json.loads(host.run(host.find_program("ip", "iproute2"), "-json", "address"))
    found = (info.get("local") for link in listing for info in link.get("addr_info", ()))
    return [ip_address(address) for address in dict.fromkeys(found) if address]


class Conntrackd:
    """It outlives an agent that crashes, so that state is replicated until traffic has left."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    async def start(
        self, interface: str, address: IPAddress, level: Level, own: list[IPAddress]
    ) -> None:
        await self.stop()
        config = _CONFIG.format(
            group=GROUP,
            port=PORT,
            address=address,
            interface=interface,
            buffer=_BUFFER,
            folder=self._folder,
            own="\n            ".join(f"IPv{each.version}_address {each}" for each in own),
            states=_LASTING_STATES if level == "established" else "",
        )
        self._process = await asyncio.to_thread(self._launch, config)
        for _ in range(200):
            await asyncio.sleep(0.025)
            if not self.running:
                break
            with suppress(host.HostError):
                # It has taken the whole table for its own, replicas included.
                return await self.disown()
        said = " ".join((self._folder / "conntrackd.log").read_text(errors="replace").split())
        await self.stop()
        raise host.HostError(f"conntrackd does not start: {printable(said[-500:])}")

    async def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            await asyncio.to_thread(self._process.wait)
        elif (self._folder / "conntrackd.sock").exists():
            # An earlier agent's.
            with suppress(host.HostError):
                await self._ask("-k")
        self._process = None

    async def disown(self) -> None:
        """Its entries may now time out without that being announced."""
        await self._ask("-f", "internal")

    async def received(self) -> int:
        """How many datagrams have come from other members. Each sends one a second at the least."""
        try:
            count = re.search(r"(\d+) Pckts recv", await self._ask("-s"))
        except host.HostError:
            # If it hangs, it has to be started again.
            await self.stop()
            raise
        return int(count[1]) if count else 0

    def _launch(self, config: str) -> subprocess.Popen[bytes]:
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            (self._folder / "conntrackd.conf").write_text(config)
            for leftover in ("lock", "sock"):
                (self._folder / f"conntrackd.{leftover}").unlink(missing_ok=True)
            with (self._folder / "conntrackd.log").open("wb") as log:
                return subprocess.Popen(
                    self._command(), stdin=subprocess.DEVNULL, stdout=log, stderr=log
                )
        except OSError as error:
            raise host.HostError(f"cannot start conntrackd: {error}; see cluster.run_dir") from None

    def _command(self) -> list[str]:
        return [
            host.find_program("conntrackd", "conntrackd"),
            "-C",
            f"{self._folder}/conntrackd.conf",
        ]

    async def _ask(self, *arguments: str) -> str:
        return await asyncio.to_thread(host.run, *self._command(), *arguments, timeout=_PATIENCE)
