"""Write new files, and never over one that exists."""

import os
from contextlib import ExitStack
from pathlib import Path

from spillway.api.settings import ConfigError


def create(path: Path, text: str, mode: int, undo: ExitStack) -> None:
    """Unless `undo` is emptied first, its end removes the file again."""
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        undo.callback(path.unlink)
        with os.fdopen(descriptor, "w", encoding="utf-8") as file:
            # Whatever the umask: the service reads its config as another user.
            os.fchmod(descriptor, mode)
            file.write(text)
    except FileExistsError:
        raise ConfigError(path, "it exists already; move it away, or write elsewhere") from None
    except OSError as error:
        raise ConfigError(path, f"cannot write it: {error.strerror}") from None
