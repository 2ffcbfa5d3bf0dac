"""Read the controllers' OpenFlow sessions, and find any change that a replaced leader has made."""

import struct
import threading
from collections import Counter, defaultdict
from dataclasses import dataclass, field

_HEADER, _ROLE = struct.Struct("!xBxxI"), struct.Struct("!8xI4xQ")
_ERROR, _FLOW_MOD, _GROUP_MOD, _BARRIER, _BARRIER_REPLY, _ROLE_REPLY = 1, 14, 15, 20, 21, 25
_MASTER = 2


@dataclass
class _Session:
    # The generation in which the switch has made this session its master.
    generation: int | None = None
    # The messages that the switch has yet to answer for, by xid. A change has whether it came from
    # the latest master, and a barrier has None.
    unanswered: dict[int, bool | None] = field(default_factory=dict)


class Witness:
    """A change counts as made once a later barrier is answered, unless it has had an error."""

    def __init__(self) -> None:
        # The changes that the latest master has made, that another has made, and that another has
        # tried and the switch has refused.
        self.changes = Counter(dict.fromkeys(("by_master", "by_another", "fenced"), 0))
        self._latest = -1
        self._sessions = defaultdict[object, _Session](_Session)
        self._lock = threading.Lock()

    def request(self, session: object, message: bytes) -> None:
        kind, xid = _HEADER.unpack_from(message)
        with self._lock:
            its = self._sessions[session]
            if kind in (_FLOW_MOD, _GROUP_MOD, _BARRIER):
                its.unanswered[xid] = None if kind == _BARRIER else its.generation == self._latest

    def reply(self, session: object, message: bytes) -> None:
        kind, xid = _HEADER.unpack_from(message)
        with self._lock:
            its = self._sessions[session]
            if kind == _ROLE_REPLY and (granted := _ROLE.unpack_from(message))[0] == _MASTER:
                its.generation, self._latest = granted[1], max(self._latest, granted[1])
            elif kind == _ERROR:
                self.changes["fenced"] += its.unanswered.pop(xid, None) is False
            while kind == _BARRIER_REPLY and xid in its.unanswered:
                if (is_master := its.unanswered.pop(next(iter(its.unanswered)))) is not None:
                    self.changes["by_master" if is_master else "by_another"] += 1
