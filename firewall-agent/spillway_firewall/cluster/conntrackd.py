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
_COMMAND_TIMEOUT = 5.0
_BUFFER = 16 * 1024 * 1024
# The closing states are replicated too, and a half-closed connection may last a long time.
_LASTING_STATES = "State Accept { ESTABLISHED CLOSE_WAIT TIME_WAIT CLOSE for TCP }"

# The mode is NOTRACK, because FTFW, which resends lost messages, follows one sequence of messages
# and so suits only two members. With the internal cache, a member announces the end of its own
# entries only, and not of replicas.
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
    """The conntrackd process.

    It outlives an agent that crashes, so that state is replicated until the traffic has moved away.
    """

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
                # At its start conntrackd treats the whole table as its own, replicas included.
                return await self.disown()
        output = " ".join((self._folder / "conntrackd.log").read_text(errors="replace").split())
        await self.stop()
        raise host.HostError(f"conntrackd does not start: {printable(output[-500:])}")

    async def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            await asyncio.to_thread(self._process.wait)
        elif (self._folder / "conntrackd.sock").exists():
            # Stop the conntrackd that an earlier agent left running.
            with suppress(host.HostError):
                await self._control("-k")
        self._process = None

    async def disown(self) -> None:
        """Flush the internal cache, so that conntrackd does not announce the end of its entries."""
        await self._control("-f", "internal")

    async def received(self) -> int:
        """Return the number of datagrams from other members. Each sends at least one a second."""
        try:
            count = re.search(r"(\d+) Pckts recv", await self._control("-s"))
        except host.HostError:
            # Stop a conntrackd that does not answer, so that the replicator starts a new one.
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

    async def _control(self, *arguments: str) -> str:
        return await asyncio.to_thread(
            host.run, *self._command(), *arguments, timeout=_COMMAND_TIMEOUT
        )
