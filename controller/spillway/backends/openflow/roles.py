"""OpenFlow's controller roles, by which a switch obeys only the latest leader."""

import struct

from os_ken.ofproto import ofproto_v1_3 as ofp

from spillway.backends.openflow.codec import ProtocolError, frame, unpack
from spillway.backends.openflow.connection import Connection
from spillway.interfaces.leadership import Term
from spillway.interfaces.steering import DeviceLost

# A role and a generation id, as in both the request and the reply.
_ROLE = struct.Struct("!I4xQ")
_NO_ROLES = (
    "it has no controller roles, so it could not fence an old leader; "
    "let it speak OpenFlow 1.3, or run one controller without [etcd]"
)


class Fence:
    """Says whether this controller may write to the switches."""

    def __init__(self, *, is_needed: bool) -> None:
        self._is_needed = is_needed
        self.term: Term | None = None

    async def claim(self, connection: Connection) -> bool:
        """Become the switch's master, or return False while this controller stands by."""
        if not self._is_needed:
            return True
        if (term := self.term) is None:
            await _generation_of(connection)
            return False
        if await _ask(connection, ofp.OFPCR_ROLE_MASTER, term.generation):
            return True
        seen = await _generation_of(connection)
        if seen > term.generation and not await term.outrank(seen):
            raise DeviceLost("it obeys a later leader")
        if not await _ask(connection, ofp.OFPCR_ROLE_MASTER, term.generation):
            raise ProtocolError("it refuses this controller the master's role")
        return True


async def _generation_of(connection: Connection) -> int:
    if (reply := await _ask(connection, ofp.OFPCR_ROLE_NOCHANGE, 0)) is None:
        raise ProtocolError(_NO_ROLES)
    return reply[1]


async def _ask(connection: Connection, role: int, generation: int) -> tuple[int, int] | None:
    """Return the role and the generation that the switch answers, or None if it does not agree."""
    if not connection.codec.modern:
        return None
    body = _ROLE.pack(role, generation % 2**64)
    answer = await connection.try_asking(
        lambda xid: frame(ofp.OFP_VERSION, ofp.OFPT_ROLE_REQUEST, xid, body), ofp.OFPT_ROLE_REPLY
    )
    if answer is None:
        return None
    granted, seen = unpack(_ROLE, answer)
    return (granted, seen) if role in (granted, ofp.OFPCR_ROLE_NOCHANGE) else None
