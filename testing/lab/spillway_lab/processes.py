"""Run commands and daemons in the lab, and wait for conditions."""

import os
import shlex
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from spillway_lab.requirements import LabError

T = TypeVar("T")

COMMAND_TIMEOUT = 60


def on(host: str | None, command: Sequence[object]) -> list[str]:
    """Return the command line that runs `command` on a host, or in the switch's namespace."""
    return [*(["ip", "netns", "exec", host] if host else []), *map(str, command)]


def run(*command: object, host: str | None = None, stdin: str = "") -> str:
    line = on(host, command)
    try:
        done = subprocess.run(
            line, input=stdin, capture_output=True, text=True, timeout=COMMAND_TIMEOUT, check=False
        )
    except subprocess.TimeoutExpired:
        raise LabError(f"`{shlex.join(line)}` did not end within {COMMAND_TIMEOUT} s") from None
    if done.returncode != 0:
        raise LabError(f"`{shlex.join(line)}` failed: {(done.stderr or done.stdout).strip()}")
    return done.stdout


def wait_for(what: str, condition: Callable[[], T | None], timeout: float = 30.0) -> T:
    """Return the first true value of `condition`.

    In a long wait, a condition that is slow to check is checked less often, so that polling
    leaves the processor to the programs that it waits for.
    """
    start = time.monotonic()
    while True:
        asked = time.monotonic()
        if value := condition():
            return value
        now = time.monotonic()
        if now > start + timeout:
            raise LabError(f"waited {timeout:g} s for {what}")
        time.sleep(max(0.02, min(10 * (now - asked), (now - start) / 10, 0.2)))


class Daemon:
    """A background process in a session of its own, so that Ctrl-C does not reach it."""

    def __init__(
        self,
        log: Path,
        command: Sequence[object],
        *,
        host: str | None = None,
        env: Mapping[str, str] | None = None,
    ) -> None:
        self.log = log
        self._command = on(host, command)
        self._env = {**os.environ, **(env or {})}
        self.start()

    def start(self) -> None:
        with self.log.open("ab") as log:
            self._log_start = log.tell()
            self.process = subprocess.Popen(
                self._command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self.log.parent,
                env=self._env,
                start_new_session=True,
            )

    def output(self) -> str:
        """Return what the process has printed since it was last started."""
        return self.log.read_bytes()[self._log_start :].decode(errors="replace")

    def has_said(self, text: str) -> bool:
        return text in self.output()

    def wait_until(self, what: str, condition: Callable[[], object]) -> None:
        def ready() -> object:
            if self.process.poll() is not None:
                raise LabError(f"{self.log.stem} ended with status {self.process.returncode}")
            return condition()

        try:
            wait_for(what, ready)
        except LabError as error:
            raise LabError(f"{error}. Its output ends:\n{self.output()[-2000:]}") from None

    def stop(self, number: signal.Signals = signal.SIGKILL) -> None:
        if self.process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, number)
            self.process.wait(COMMAND_TIMEOUT)
