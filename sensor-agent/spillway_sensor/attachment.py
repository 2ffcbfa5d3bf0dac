"""Put the filter on capture interfaces, and take it off.

The filter stays on an interface when the agent ends. The next agent replaces the program in one
step and keeps its maps, so neither a restart nor an upgrade loses an entry or a count.
"""

import errno
import os
import socket
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from spillway_sensor import libbpf
from spillway_sensor.interfaces import (
    Unusable,
    check_capture_only,
    index_of,
    show_vlan_tags,
    vlan_offloads,
)
from spillway_sensor.libbpf import Mode, Program

OBJECT = Path(__file__).with_name("filter.bpf.o")
PROGRAM = "spillway"


@dataclass(frozen=True)
class Attachment:
    program: Program
    modes: dict[str, Mode]

    def verify(self) -> None:
        """Raise `Unusable` if an interface has lost the filter, or is no longer fit for it."""
        for name, mode in self.modes.items():
            check_capture_only(name)
            show_vlan_tags(name)
            if libbpf.attached(index_of(name)) != {mode: self.program.id}:
                raise Unusable(f"the filter has been taken off {name}")


def load(reused: Program | None = None) -> Program:
    with _explained("load the XDP filter, which needs Linux 5.18 or later"):
        return Program.load(OBJECT, PROGRAM, reused.maps if reused else {})


def check(names: Iterable[str]) -> None:
    """Raise `Unusable` if `attach` would refuse. This changes nothing."""
    with ExitStack() as stack:
        for name in names:
            check_capture_only(name)
            vlan_offloads(name)
            _running_filter(name, stack)
        load().close()


@contextmanager
def attach(names: Sequence[str]) -> Iterator[Attachment]:
    """Attach the filter. If an interface is or becomes unusable, take it off all of them.

    No agent would be left to end their entries when the controller says so.
    """
    with ExitStack() as stack:
        for name in names:
            stack.enter_context(_lock(name))
        try:
            check(names)
            running = {name: _running_filter(name, stack) for name in names}
            program = load(next((each[1] for each in running.values() if each), None))
            stack.callback(program.close)
            yield Attachment(program, {n: _attach(program, n, running[n]) for n in names})
        except Unusable:
            for name in names:
                with suppress(Unusable):
                    _detach(name)
            raise


def detach(name: str) -> bool:
    """Take the filter off an interface, and return whether it was there."""
    with _lock(name):
        return _detach(name)


def _detach(name: str) -> bool:
    with _explained(f"take the filter off {name}"):
        for mode, number in libbpf.attached(index_of(name)).items():
            with closing(Program.by_id(number)) as program:
                if program.name == PROGRAM:
                    program.detach(index_of(name), mode)
                    return True
    return False


def _running_filter(name: str, stack: ExitStack) -> tuple[Mode, Program] | None:
    with _explained(f"read the XDP program of {name}"):
        running = None
        for mode, number in libbpf.attached(index_of(name)).items():
            running = mode, stack.enter_context(closing(Program.by_id(number)))
            if running[1].name != PROGRAM:
                raise Unusable(
                    f"{name} has someone else's XDP program, {running[1].name or 'unnamed'} "
                    f"(id {number}); Spillway will not replace it"
                )
        return running


def _attach(program: Program, name: str, running: tuple[Mode, Program] | None) -> Mode:
    show_vlan_tags(name)
    with _explained(f"attach the filter to {name}"):
        mode, old = running or (Mode.NATIVE, None)
        try:
            program.attach(index_of(name), mode, old)
        except OSError:
            if running:
                raise
            # The driver has no XDP, or none for frames as large as this interface's.
            program.attach(index_of(name), mode := Mode.GENERIC, None)
    return mode


@contextmanager
def _lock(name: str) -> Iterator[None]:
    """Keep other agents off an interface. An abstract socket's name is local to its namespace."""
    with socket.socket(socket.AF_UNIX) as lock:
        try:
            lock.bind(b"\0spillway-sensor/" + os.fsencode(name)[:64])
        except OSError:
            raise Unusable(f"an agent is running on {name}; stop it first") from None
        yield


@contextmanager
def _explained(doing: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        why = "that takes root" if error.errno == errno.EPERM else error.strerror
        raise Unusable(f"cannot {doing}: {why}") from None
