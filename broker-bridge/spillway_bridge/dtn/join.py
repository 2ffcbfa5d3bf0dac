"""Join the path that one session logs to the files and connections that its process has open.

A client can forge records in the log, but not what the kernel shows. So every file that may be the
transfer's is reported, and Zeek grants a shunt only if the policy allows all of them.
"""

from collections.abc import Iterator

from spillway.api.reports import MAX_CONNECTIONS, MAX_PATHS, Connection, Transfer
from spillway_bridge.dtn.processes import File, Holdings, Process

_MAX_PATH = 4096


class Unjoinable(Exception):
    """The session can no longer be followed. The message never quotes the session's text."""


class Join:
    """Turns one session's transfers into reports. It is made when the session logs in."""

    def __init__(self, session: str, process: Process, *, trust_log: bool) -> None:
        self._session = session
        self._process = process
        self._trust_log = trust_log
        # The files that are open at the login, such as logs, belong to no transfer.
        self._at_login = process.holdings()
        inode = self._at_login.control
        self.control = process.connections(frozenset([inode])).get(inode) if inode else None
        # The paths that have started since the last look, and the one that is still running.
        self._started: list[str] = []
        self._running: str | None = None
        self._sockets = frozenset[int]()
        self._connections: dict[int, Connection] = {}
        self._last: tuple[object, ...] = ()

    def start(self, path: str) -> None:
        self._started.append(path)
        self._running = path

    def finish(self) -> None:
        self._running = None

    def look(self) -> Iterator[Transfer]:
        """Yield what has changed. Raise `OSError` if the process moves on while it is read."""
        held = self._process.holdings()
        # A connection that opens between two transfers belongs to the second.
        connections = {n: each for n, each in self._connections.items() if n in held.sockets}
        if self._running is not None and (self._started or held.sockets != self._sockets):
            if unknown := held.sockets - connections.keys():
                connections |= self._process.connections(unknown)
            sockets = held.sockets
        else:
            sockets = self._sockets
        transfers = [self._transfer([path], connections) for path in self._passed()]
        transfers += self._current(held, connections)
        # Otherwise one file might be paired with the next one's connections.
        if transfers and self._process.holdings() != held:
            raise BlockingIOError
        self._started, self._sockets, self._connections = [], sockets, connections
        for transfer in transfers:
            # An upload's size changes all the time, so it is not compared.
            state = transfer.paths, transfer.verified, transfer.connections
            if transfer.connections and state != self._last:
                self._last = state
                yield transfer

    def _passed(self) -> list[str]:
        """Return the paths of the transfers that were over before they could be looked at."""
        return self._started if self._running is None else self._started[:-1]

    def _current(self, held: Holdings, connections: dict[int, Connection]) -> list[Transfer]:
        if not connections:
            return []
        sizes = {file: self._process.size_of(file) for file in held.files - self._at_login.files}
        files = {file: size for file, size in sorted(sizes.items()) if size is not None}
        named = [] if self._running is None else [self._running]
        files = {file: size for file, size in files.items() if file.path in named} or files
        if not files:
            return [self._transfer(named, connections, self._trust_log)] if named else []
        paths = list(dict.fromkeys([*named, *(file.path for file in files)]))
        if len(paths) > MAX_PATHS:
            raise Unjoinable("its process has too many files open")
        facts = self._facts_of(*files.popitem()) if len(files) == 1 else {}
        return [self._transfer(paths, connections, True).model_copy(update=facts)]

    def _facts_of(self, file: File, size: int) -> dict[str, object]:
        if self._process.writes(file):
            return {"direction": "receive"}
        return {"direction": "send", "size": size}

    def _transfer(
        self, paths: list[str], connections: dict[int, Connection], verified: bool = False
    ) -> Transfer:
        if len(connections) > MAX_CONNECTIONS:
            raise Unjoinable("its process has too many connections")
        texts = [path.encode(errors="surrogateescape").decode(errors="replace") for path in paths]
        return Transfer(
            session=self._session,
            paths=[text[:_MAX_PATH] for text in texts],
            verified=verified,
            connections=list(connections.values()),
        )
