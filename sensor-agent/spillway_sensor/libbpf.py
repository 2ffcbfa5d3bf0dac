"""The part of the system's libbpf that the agent calls. A call that fails raises `OSError`."""

import ctypes
import errno
import os
import struct
from collections.abc import Iterator, Mapping
from ctypes import byref, c_void_p
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import Any, Self

_ONLY_IF_NONE, _REPLACE = 1, 16
_NO_OVERWRITE = 1
_MAX_MAPS = 64
_BATCH = 4096
# The first fields of the kernel's bpf_prog_info and bpf_map_info.
_PROGRAM_INFO = struct.Struct("4xI44xIQ16s")
_MAP_INFO = struct.Struct("8xII8x16s")


class Mode(IntEnum):
    """Where an XDP program runs. The values are the kernel's flags."""

    NATIVE = 4
    GENERIC = 2
    OFFLOADED = 8


@cache
def _library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libbpf.so.1", use_errno=True)
    except OSError:
        raise OSError(errno.ENOENT, "libbpf 1 is missing; install libbpf1, or libbpf") from None


def call(name: str, *arguments: Any) -> int:
    result: int = _library()[name](*arguments)
    if result < 0:
        raise OSError(-result, os.strerror(-result))
    return result


def _pointer(name: str, *arguments: Any) -> c_void_p:
    function = _library()[name]
    function.restype = c_void_p
    if not (found := function(*arguments)):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return c_void_p(found)


def _info(descriptor: int, layout: struct.Struct, *inputs: object) -> tuple[Any, ...]:
    buffer = ctypes.create_string_buffer(layout.pack(*inputs), layout.size)
    call("bpf_obj_get_info_by_fd", descriptor, buffer, byref(ctypes.c_uint32(layout.size)))
    return layout.unpack(buffer.raw)


class Map:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._key_size, self._value_size, name = _info(descriptor, _MAP_INFO, 0, 0, b"")
        self.name: str = name.rstrip(b"\0").decode()

    def put(self, key: bytes, value: bytes) -> None:
        call("bpf_map_update_elem", self.descriptor, key, value, ctypes.c_uint64(0))

    def add(self, key: bytes, value: bytes) -> None:
        """Add a key, or raise `FileExistsError`."""
        call("bpf_map_update_elem", self.descriptor, key, value, ctypes.c_uint64(_NO_OVERWRITE))

    def get(self, key: bytes, *, per_cpu: bool = False) -> bytes:
        """Return a key's value, or each processor's in a row. May raise `FileNotFoundError`."""
        copies = call("libbpf_num_possible_cpus") if per_cpu else 1
        value = ctypes.create_string_buffer(copies * self._value_size)
        call("bpf_map_lookup_elem", self.descriptor, key, value)
        return value.raw

    def delete(self, key: bytes) -> None:
        """Delete a key, or raise `FileNotFoundError`."""
        call("bpf_map_delete_elem", self.descriptor, key)

    def items(self) -> Iterator[tuple[bytes, bytes]]:
        keys = ctypes.create_string_buffer(_BATCH * self._key_size)
        values = ctypes.create_string_buffer(_BATCH * self._value_size)
        place, after, more = ctypes.c_uint64(), None, True
        while more:
            count = ctypes.c_uint32(_BATCH)
            try:
                arguments = after, byref(place), keys, values, byref(count), None
                call("bpf_map_lookup_batch", self.descriptor, *arguments)
            except FileNotFoundError:
                more = False
            after = byref(place)
            yield from zip(
                _cut(keys.raw, self._key_size, count.value),
                _cut(values.raw, self._value_size, count.value),
                strict=True,
            )


def _cut(data: bytes, size: int, count: int) -> list[bytes]:
    return [data[start : start + size] for start in range(0, size * count, size)]


@dataclass
class Program:
    """A loaded program, with its maps by name. Closing it does not detach it."""

    descriptor: int
    id: int
    name: str
    maps: dict[str, Map]

    @classmethod
    def load(cls, path: Path, name: str, reused: Mapping[str, Map]) -> Self:
        """Load a program from an object file. It shares the `reused` maps that it has names for."""
        file = _pointer("bpf_object__open_file", os.fsencode(path), None)
        try:
            for each, old in reused.items():
                try:
                    new = _pointer("bpf_object__find_map_by_name", file, each.encode())
                except FileNotFoundError:
                    continue
                call("bpf_map__reuse_fd", new, old.descriptor)
            call("bpf_object__load", file)
            program = _pointer("bpf_object__find_program_by_name", file, name.encode())
            return cls._open(os.dup(call("bpf_program__fd", program)))
        finally:
            _library().bpf_object__close(file)

    @classmethod
    def by_id(cls, number: int) -> Self:
        return cls._open(call("bpf_prog_get_fd_by_id", number))

    @classmethod
    def _open(cls, descriptor: int) -> Self:
        ids = (ctypes.c_uint32 * _MAX_MAPS)()
        inputs = 0, _MAX_MAPS, ctypes.addressof(ids), b""
        number, count, _, name = _info(descriptor, _PROGRAM_INFO, *inputs)
        maps = [Map(call("bpf_map_get_fd_by_id", each)) for each in ids[:count]]
        return cls(descriptor, number, name.rstrip(b"\0").decode(), {m.name: m for m in maps})

    def close(self) -> None:
        os.close(self.descriptor)
        for each in self.maps.values():
            os.close(each.descriptor)

    def attach(self, index: int, mode: Mode, replacing: "Program | None") -> None:
        """Attach to an interface in one step, unless it has any other program than `replacing`."""
        flags = mode | (_REPLACE if replacing else _ONLY_IF_NONE)
        call("bpf_xdp_attach", index, self.descriptor, flags, replacing and replacing._as_old())

    def detach(self, index: int, mode: Mode) -> None:
        call("bpf_xdp_detach", index, mode | _REPLACE, self._as_old())

    def _as_old(self) -> bytes:
        """Return libbpf's bpf_xdp_attach_opts, with this as the program that is expected."""
        return struct.pack("Ni4x", struct.calcsize("Ni4x"), self.descriptor)


def attached(index: int) -> dict[Mode, int]:
    """Return the ids of an interface's XDP programs."""
    found = {mode: ctypes.c_uint32() for mode in Mode}
    for mode, number in found.items():
        call("bpf_xdp_query_id", index, mode, byref(number))
    return {mode: number.value for mode, number in found.items() if number.value}
