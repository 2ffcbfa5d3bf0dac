"""Create several files and folders, so that either all of them exist afterwards or none does."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from spillway.api.settings import ConfigError

PUBLIC, PRIVATE = 0o644, 0o600


class NewFiles:
    """Creates what does not exist yet. Modes ignore the umask, as services run as other users."""

    def __init__(self, undo: ExitStack) -> None:
        self._undo = undo

    def folder(self, path: Path, mode: int = 0o755) -> bool:
        """Make a folder and its parents. Return False, and change nothing, if it is there."""
        try:
            if path.is_dir():
                return False
            self.folder(path.parent)
            if path.is_dir():
                return False
            path.mkdir()
            self._undo.callback(path.rmdir)
            path.chmod(mode)
        except OSError as error:
            raise ConfigError(path, f"cannot make this folder: {error.strerror}") from None
        return True

    def file(self, path: Path, text: str, mode: int) -> None:
        try:
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
            self._undo.callback(path.unlink)
            with os.fdopen(descriptor, "w", encoding="utf-8") as file:
                os.fchmod(descriptor, mode)
                file.write(text)
        except FileExistsError:
            raise ConfigError(path, "it exists already; move it away, or write elsewhere") from None
        except OSError as error:
            raise ConfigError(path, f"cannot write it: {error.strerror}") from None


@contextmanager
def all_or_nothing() -> Iterator[NewFiles]:
    """Remove whatever the block has created, if it raises."""
    with ExitStack() as undo:
        yield NewFiles(undo)
        undo.pop_all()
