"""Send small flows beside a transfer, and count those that Zeek has seen whole."""

from contextlib import suppress

from spillway_lab.lab import BaseLab
from spillway_lab.network import DTN, REMOTE
from spillway_lab.processes import wait_for
from spillway_lab.requirements import LabError
from spillway_lab.sockets import connect
from spillway_lab.zeek_logs import Row

COUNT = 10
_PORT, _BYTES = 5201, 4000


def send() -> None:
    for _ in range(COUNT):
        client, server = connect(REMOTE, REMOTE.ipv4, DTN, DTN.ipv4, _PORT)
        with client, server, client.makefile("rb") as reply:
            server.sendall(b"x" * _BYTES)
            reply.read(_BYTES)


def count_whole(lab: BaseLab) -> int:
    def rows() -> list[Row]:
        return [row for row in lab.log("conn") if row["id.resp_p"] == _PORT]

    # Zeek writes a row a few seconds after the close.
    with suppress(LabError):
        wait_for("conn.log", lambda: len(rows()) >= COUNT, 20)
    # `resp_ip_bytes` has only what Zeek saw.
    return sum(row["resp_ip_bytes"] > _BYTES and row["conn_state"] == "SF" for row in rows())
