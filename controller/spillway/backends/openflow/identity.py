"""Who this controller is to its switches, and which switches it has met."""

import hashlib
import os
import secrets
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from spillway.interfaces.store import StateStore, StoreError

_NOTE = "switches"
_MACHINE_ID = Path("/etc/machine-id")


class KnownSwitch(BaseModel, frozen=True):
    # The MAC addresses of its ports tell it from another device with the same datapath id.
    macs: frozenset[str] = frozenset()
    # The ids of the groups that this controller has written to it.
    groups: frozenset[int] = frozenset()
    # The controller that it was found to belong to, if that is another one.
    owner: int | None = None


class _Contents(BaseModel):
    seed: str = Field(default_factory=secrets.token_hex)
    # The switches, by datapath id.
    switches: dict[int, KnownSwitch] = {}


class _Shared(BaseModel):
    """The store's note, through which a site's controllers appear to the switches as one."""

    controller: int = Field(default_factory=lambda: secrets.randbits(48))
    switches: dict[int, KnownSwitch]


class Identity:
    """The `.identity` file, or the store's note once the controller has been part of a site's."""

    def __init__(self, store: Path) -> None:
        self._path = Path(f"{store.resolve()}.identity")
        self._saved: _Contents | None = None
        try:
            self._contents = _Contents.model_validate_json(self._path.read_bytes())
            self._saved = self._contents.model_copy(deep=True)
        except FileNotFoundError:
            self._contents = _Contents()
        except (OSError, ValidationError) as error:
            why = error.strerror if isinstance(error, OSError) else "it is damaged"
            raise StoreError(
                f"{self._path}: {why}; restore it, or delete it and run `spillway adopt`"
            ) from None
        # A copy of the files, in another folder or on another host, is another controller.
        digest = hashlib.blake2b(self._contents.seed.encode() + bytes(self._path), digest_size=6)
        with suppress(OSError):
            digest.update(_MACHINE_ID.read_bytes())
        self.controller = int.from_bytes(digest.digest())
        # Its id before it began or ceased to use etcd. A table with that marker is its own too.
        self.former = self.controller
        self._shared: tuple[StateStore, _Shared] | None = None

    async def load(self, store: StateStore, *, is_elected: bool) -> None:
        """Take up what earlier leaders knew. The first leader shares what it knows itself."""
        if text := await store.note(_NOTE):
            shared = _Shared.model_validate_json(text)
        elif is_elected:
            shared = _Shared(switches=self._contents.switches)
            store.save_note(_NOTE, shared.model_dump_json())
        else:
            return
        self._shared, self._contents.switches = (store, shared), shared.switches
        if is_elected:
            self.controller = shared.controller
        else:
            self.former = shared.controller

    @property
    def is_lasting(self) -> bool:
        """Whether the controller would have the same id after a restart."""
        return self._saved is not None

    def switch(self, dpid: int) -> KnownSwitch:
        return self._contents.switches.get(dpid, KnownSwitch())

    def remember(self, dpid: int, switch: KnownSwitch) -> str | None:
        """Write the file if it is out of date. Return why that failed, if it did."""
        is_news, self._contents.switches[dpid] = switch != self.switch(dpid), switch
        if self._shared and is_news:
            store, shared = self._shared
            store.save_note(_NOTE, shared.model_dump_json())
        if self._contents == self._saved:
            return None
        draft = Path(f"{self._path}.new")
        try:
            with draft.open("w") as file:
                file.write(self._contents.model_dump_json())
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self._path)
        except OSError as error:
            return f"cannot write {self._path}: {error.strerror}"
        self._saved = self._contents.model_copy(deep=True)
        return None
