"""Fold the store's write-ahead log into the database, off the event loop.

That waits for the disk several times. By itself SQLite would do it within whichever write fills
the log, and so hold every request.
"""

import sqlite3
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

# 64 MiB. SQLite steps in at this size, should the thread fall behind.
MAX_PAGES = 16_384
ROWS_BETWEEN_FOLDS = 1000


class Folder:
    def __init__(self, path: Path, db: sqlite3.Connection) -> None:
        self._uri = f"{path.absolute().as_uri()}?mode=rw"
        self._db = db
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="store")
        self._folding: Future[int] | None = None
        self._folded_at = 0
        db.execute(f"PRAGMA wal_autocheckpoint = {MAX_PAGES}")

    def close(self) -> None:
        self._thread.shutdown()

    def fold_if_due(self) -> None:
        if self._folding is not None and self._folding.done():
            pages, self._folding = self._folding.result(), None
            if pages > MAX_PAGES // 2:
                # The log starts over only if no write comes while it is folded, and writes have
                # not paused. Now, right behind the thread, the least is left to wait for.
                with suppress(sqlite3.Error):
                    _fold_once(self._db)
        due = self._db.total_changes - self._folded_at >= ROWS_BETWEEN_FOLDS
        if due and self._folding is None:
            self._folded_at = self._db.total_changes
            self._folding = self._thread.submit(self._fold)

    def _fold(self) -> int:
        # A failure loses nothing: it all stays in the log, and writes report the disk's trouble.
        with suppress(sqlite3.Error), closing(sqlite3.connect(self._uri, uri=True)) as db:
            # Each pass is for what was written during the one before.
            for _ in range(2):
                _fold_once(db)
            return _fold_once(db)
        return 0


def _fold_once(db: sqlite3.Connection) -> int:
    """Returns the pages in the log."""
    return int(db.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchone()[1])
