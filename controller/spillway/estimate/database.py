"""Sums up the rows in DuckDB, and keeps those that may be part of a large transfer."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, groupby
from operator import itemgetter
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import TYPE_CHECKING, Any, NamedTuple

from spillway.api.values import printable
from spillway.estimate.files import Block
from spillway.estimate.load import MINUTE, SECOND, Load
from spillway.estimate.result import Damage, EstimateError
from spillway.estimate.rows import MACROS, typed_rows
from spillway.estimate.transfers import Connection, Service, Thresholds

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

# DuckDB moves what does not fit into the temporary folder. Each thread needs memory of its own.
MEMORY_LIMIT = "160MB"
THREADS = 2
MOST_DAMAGED_FILES = 10
# The lower bounds of the classes of connections, in bytes.
SIZE_CLASSES = (0, *(10**power for power in range(4, 12)))

_CLASS = " + ".join(f"(sent + received >= {least})::INTEGER" for least in SIZE_CLASSES[1:])
_TOTALS = f"""
    SELECT fault, {_CLASS}, count(*), sum(sent + received), min(start), max(start + lasts),
        count(*) FILTER (corrected), count(*) FILTER (local_orig <> local_resp),
        count(*) FILTER (NOT timed AND greatest(sent, received) >= $threshold)
    FROM (
        SELECT * REPLACE (if(fault IS NULL, sent, 0) AS sent,
            if(fault IS NULL, received, 0) AS received, if(fault IS NULL, start, 0) AS start,
            if(fault IS NULL, lasts, 0) AS lasts)
        FROM block)
    GROUP BY ALL"""

_FIRST_FAULT = "SELECT rowid + 1, fault FROM block WHERE fault <> 'empty' ORDER BY 1 LIMIT 1"

# This is `Load.add` for a whole block.
_LOAD = f"""
    WITH spans AS NOT MATERIALIZED (
        SELECT start, lasts, sent + received AS size, start // {MINUTE} AS first,
            (start + lasts - 1) // {MINUTE} AS last
        FROM block WHERE fault IS NULL),
    parts AS (
        SELECT first, last, sum(size) AS size, sum(size) AS head, 0 AS whole
        FROM spans WHERE first = last GROUP BY first, last
        UNION ALL
        SELECT first, last, size, size::HUGEINT * ((first + 1) * {MINUTE} - start) // lasts,
            size::HUGEINT * {MINUTE} // lasts
        FROM spans WHERE first < last),
    changes AS (
        SELECT unnest([first, first + 1, last, last + 1]) AS minute,
            unnest([head, whole - head, tail - whole, -tail]) AS change
        FROM (SELECT *, size - head - whole * (last - first - 1) AS tail FROM parts))
    SELECT minute, sum(change) FROM changes GROUP BY minute"""

_KEEP = """
    INSERT INTO connections
    SELECT hash(orig_h, resp_h, resp_p), orig_h, resp_h, resp_p, proto = 'tcp', start, lasts,
        sent + received, greatest(sent, received), sent >= received, orig_p, service,
        local_orig, local_resp
    FROM block
    WHERE fault IS NULL
        AND (proto = 'tcp' OR proto = 'udp' AND greatest(sent, received) >= $threshold)"""

_TABLE = """
    CREATE TABLE connections (
        key UBIGINT, orig_h VARCHAR, resp_h VARCHAR, resp_p USMALLINT, tcp BOOLEAN, start BIGINT,
        lasts BIGINT, bytes BIGINT, size BIGINT, client_sends BOOLEAN, orig_p USMALLINT,
        protocols VARCHAR, local_orig BOOLEAN, local_resp BOOLEAN)"""

# This leaves out the services that cannot pass the threshold. The short connections that touch one
# window start in two neighbouring slots, and a long one gives a window only its share.
_NARROW = """
    CREATE TABLE candidates AS
    WITH heavy AS (SELECT key FROM connections GROUP BY key HAVING sum(size) >= $threshold),
    slots AS (
        SELECT key, if(lasts <= $window, start // (2 * $window), -1) AS slot, max(size) AS largest,
            sum(size * least($window / lasts, 1)) AS size
        FROM connections SEMI JOIN heavy USING (key) GROUP BY ALL),
    fast AS (
        SELECT key FROM slots GROUP BY key
        HAVING max(largest) >= $threshold
            OR 2 * max(if(slot < 0, 0, size)) + max(if(slot < 0, size, 0)) + 1 >= $threshold)
    SELECT * FROM connections SEMI JOIN fast USING (key)"""

_CANDIDATES = """
    SELECT orig_h, resp_h, resp_p, if(tcp, 'tcp', 'udp'), start, start + lasts, bytes, size,
        client_sends, orig_p, protocols, local_orig, local_resp
    FROM candidates ORDER BY ALL"""

# Shunts come and go at whole seconds here. Those of one second count as live together.
_SWITCH = f"""
    WITH shunts AS (
        FROM read_csv($file, header = false, auto_detect = false, hive_partitioning = false,
            buffer_size = 4000000,
            columns = {{start: 'BIGINT', stop: 'BIGINT', entries: 'BIGINT'}})),
    events AS (
        SELECT start // {SECOND} AS second, 1 AS begun, entries AS added, 0 AS ended, 0 AS deleted
        FROM shunts UNION ALL SELECT stop // {SECOND}, 0, 0, 1, entries FROM shunts),
    seconds AS (
        SELECT second, sum(begun)::BIGINT AS begun, sum(added)::BIGINT AS added,
            sum(ended)::BIGINT AS ended, sum(deleted)::BIGINT AS deleted
        FROM events GROUP BY second)
    SELECT begun, added, ended, deleted FROM seconds ORDER BY second"""


@dataclass
class Totals:
    """The sums of all the rows that are not damaged."""

    connections: Counter[int] = field(default_factory=Counter)
    bytes: Counter[int] = field(default_factory=Counter)
    files: set[Path] = field(default_factory=set)
    since: int = 2**63
    until: int = 0
    load: Load = field(default_factory=Load)
    corrected: int = 0
    # The rows that say that exactly one host is local.
    crossing: int = 0
    # The large connections that have no duration.
    untimed: int = 0
    damaged_lines: int = 0
    damage: dict[Path, Damage] = field(default_factory=dict)


class _Parsed(NamedTuple):
    path: Path
    # These are the rows of `_TOTALS` that have no fault, and those of `_LOAD`.
    sums: list[Any]
    load: list[Any]
    damage: Damage | None


class Database:
    def __init__(self, db: "DuckDBPyConnection", folder: Path, limits: Thresholds) -> None:
        self._db = db
        self._folder = folder
        self._limits = limits
        self.totals = Totals()
        db.execute(MACROS + _TABLE)

    def read(self, blocks: Iterable[Block]) -> None:
        """Parse some blocks at a time, since DuckDB keeps only one thread busy with each."""
        with ThreadPoolExecutor(THREADS) as parsers:
            parsing = deque[Future[_Parsed]]()
            for block in blocks:
                parsing.append(parsers.submit(self._parse, block))
                if len(parsing) > THREADS:
                    self._add(parsing.popleft().result())
            for each in parsing:
                self._add(each.result())

    def _parse(self, block: Block) -> _Parsed:
        query, parameters = typed_rows(block.layout)
        threshold = {"threshold": self._limits.threshold_bytes}
        with self._db.cursor() as db, NamedTemporaryFile(dir=self._folder) as file:
            file.write(block.text)
            file.flush()
            parameters |= {"file": file.name, "least": max(self._limits.least_bytes, 1)}
            db.execute("SET enable_progress_bar = false")
            db.execute(f"CREATE TEMP TABLE block AS {query}", parameters)
            db.execute(_KEEP, threshold)
            sums = db.execute(_TOTALS, threshold).fetchall()
            damage = None
            if lines := sum(rows for fault, _, rows, *_ in sums if fault not in (None, "empty")):
                [(row, fault)] = db.execute(_FIRST_FAULT).fetchall()
                name, line = printable(str(block.path)), block.line_of(row)
                damage = Damage(file=name, lines=lines, first_line=line, fault=fault)
            good = [each[1:] for each in sums if each[0] is None]
            return _Parsed(block.path, good, db.execute(_LOAD).fetchall(), damage)

    def _add(self, parsed: _Parsed) -> None:
        totals = self.totals
        for size_class, rows, size, since, until, corrected, crossing, untimed in parsed.sums:
            totals.files.add(parsed.path)
            totals.connections[size_class] += rows
            totals.bytes[size_class] += size
            totals.since, totals.until = min(totals.since, since), max(totals.until, until)
            totals.corrected += corrected
            totals.crossing += crossing
            totals.untimed += untimed
        for minute, change in parsed.load:
            totals.load.change(minute, change)
        if damage := parsed.damage:
            totals.damaged_lines += damage.lines
            if known := totals.damage.get(parsed.path):
                more = {"lines": known.lines + damage.lines}
                totals.damage[parsed.path] = known.model_copy(update=more)
            elif len(totals.damage) < MOST_DAMAGED_FILES:
                totals.damage[parsed.path] = damage

    def narrow(self) -> int:
        """Keep only the connections that may be in large transfers, and return their number."""
        limits = self._limits
        self._db.execute("SET preserve_insertion_order = false")
        [(count,)] = self._all(
            _NARROW, threshold=limits.threshold_bytes, window=limits.threshold_time
        )
        self._db.execute("DROP TABLE connections")
        return int(count)

    def services(self) -> Iterator[tuple[Service, Iterator[Connection]]]:
        """Yield each service's connections by their start. A pair's services come together."""
        for key, rows in groupby(self._stream(_CANDIDATES), itemgetter(0, 1, 2, 3)):
            yield Service._make(key), (Connection._make(row[4:]) for row in rows)

    def changes_by_second(self, shunts: Path) -> Iterator[tuple[int, int, int, int]]:
        """Yield the shunts and the entries that begin, and then those that end, in each second.

        Each line of the file has a shunt's start, its end and the number of its entries.
        """
        return self._stream(_SWITCH, file=str(shunts))

    def _all(self, query: str, **parameters: object) -> list[Any]:
        return self._db.execute(query, parameters).fetchall()

    def _stream(self, query: str, **parameters: object) -> Iterator[Any]:
        result = self._db.execute(query, parameters)
        return chain.from_iterable(iter(lambda: result.fetchmany(4096), []))


@contextmanager
def open_database(folder: Path, limits: Thresholds) -> Iterator[Database]:
    """Open a database that can touch no file outside the folder, and load no extension."""
    try:
        import duckdb
    except ImportError:
        raise EstimateError(
            'this command needs DuckDB; in a checkout of Spillway, run: pip install ".[estimate]"'
        ) from None
    settings: dict[str, Any] = {
        "memory_limit": MEMORY_LIMIT,
        "threads": THREADS,
        "temp_directory": str(folder / "spill"),
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
    }
    try:
        with duckdb.connect(config=settings) as db:
            db.execute("SET allowed_directories = [$folder]", {"folder": str(folder)})
            db.execute(
                "SET enable_external_access = false; SET enable_progress_bar = false;"
                "SET GLOBAL TimeZone = 'UTC'"
            )
            yield Database(db, folder, limits)
    except (duckdb.IOException, duckdb.OutOfMemoryException) as error:
        raise EstimateError(
            f"DuckDB ran out of room in memory or in {folder.parent}, which TMPDIR sets: "
            + str(error).splitlines()[0]
        ) from None
