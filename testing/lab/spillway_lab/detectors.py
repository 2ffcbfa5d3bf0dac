"""Collect each detector's log of the demo's transfers, and measure how soon it reacted."""

import socket
import struct
from contextlib import suppress
from typing import NamedTuple

from spillway.api.messages import Flow, ShuntView
from spillway.api.values import printable
from spillway_lab import gridftp
from spillway_lab.lab import Lab
from spillway_lab.processes import wait_for
from spillway_lab.requirements import LabError
from spillway_lab.zeek_logs import Row

_ETH_P_IP, _SO_TIMESTAMP, _SYN = 0x0800, 29, 0x02


class Summary(NamedTuple):
    # This is the time from the packet that decided the first shunt to the switch's confirmation.
    reaction_ms: float
    rows: list[Row]


class Zeek:
    name = "zeek"
    title = "spillway.log"
    # These are the data ports of the allowed transfer, and of the other one.
    ports = gridftp.DATA_PORTS, gridftp.DATA_PORTS

    def __init__(self, lab: Lab) -> None:
        self._lab = lab

    def summary(self) -> Summary:
        rows = wait_for("Zeek to log both transfers", self._settled, timeout=15)
        installed = {row["shunt_id"] for row in rows if row["status"] == "installed"}
        for row in rows:
            if row["status"] == "requested" and row["shunt_id"] in installed:
                break
        else:
            output = "; ".join(f"{row['status']}: {row.get('reason')}" for row in rows)
            raise LabError(f"no bypass was installed. spillway.log says: {printable(output)}")
        shunt = self._lab.api(lambda client: client.get(row["shunt_id"], client="zeek")).shunt
        assert shunt is not None
        return Summary((shunt.installed_at - self.decided_at(row)) * 1000, rows)

    def decided_at(self, row: Row) -> float:
        return float(row["ts"])

    def _settled(self) -> list[Row] | None:
        rows = self._lab.log()
        statuses = [row["status"] for row in rows]
        ended = statuses.count("ended") == statuses.count("installed")
        return rows if ended and "declined" in statuses else None


class Netfilter:
    name = "netfilter"
    title = "The firewall's shunts"
    ports = gridftp.MARKED_PORTS, gridftp.UNMARKED_PORTS

    def __init__(self, lab: Lab) -> None:
        self._lab = lab
        # The socket is read only afterwards, so it keeps the first packets and drops the rest.
        self._tap = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM)
        self._tap.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMP, 1)
        self._tap.bind(("sensor-a", _ETH_P_IP))

    def summary(self) -> Summary:
        shunts = self._lab.api(lambda client: client.shunts())
        if not shunts:
            output = self._lab.agent.output()[-2000:]
            raise LabError(f"no bypass was installed. The firewall's agent says:\n{output}")
        first = min(shunts, key=lambda shunt: shunt.installed_at)
        assert isinstance(first.match, Flow)
        reaction = first.installed_at - self._established_at(first.match)
        return Summary(reaction * 1000, list(map(_row, shunts)))

    def _established_at(self, flow: Flow) -> float:
        with self._tap, suppress(BlockingIOError):
            while True:
                packet, [(_, _, stamp)], _, _ = self._tap.recvmsg(128, 64, socket.MSG_DONTWAIT)
                *ports, flags = struct.unpack_from(
                    "!HH9xB", packet.ljust(128), 4 * (packet[0] & 15)
                )
                if ports == [flow.orig_p, flow.resp_p] and not flags & _SYN:
                    seconds, microseconds = struct.unpack("ll", stamp)
                    return float(seconds + microseconds / 1e6)
        raise LabError("the sensor port did not show the data connection open")


def _row(shunt: ShuntView) -> Row:
    fields = shunt.model_dump(mode="json", include={"action", "policy"})
    return {
        "status": "installed",
        "shunt_id": shunt.id,
        **fields,
        **shunt.match.model_dump(mode="json"),
        "bytes": shunt.bytes_out + shunt.bytes_in,
    }
