"""Start a controller on a copy of its store, with no switch and no listener.

That is the real start-up path, so what it makes of a config cannot differ from a real start.
"""

import shutil
import sqlite3
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, closing
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from spillway.api.status import SwitchStatus
from spillway.app.controller import Controller
from spillway.backends.openflow.connection import DIALECTS
from spillway.config.load import Site
from spillway.interfaces.store import StoreError
from spillway.model.capabilities import Capabilities
from spillway.model.shunt import Key
from spillway.storage.check import open_to_read
from spillway.storage.database import Store


class Rehearsal(NamedTuple):
    controller: Controller
    store: Store
    # The shunts that were live in the store before the start.
    found: set[Key]


@asynccontextmanager
async def rehearse(
    site: Site, switches: Mapping[str, SwitchStatus] | None = None
) -> AsyncIterator[Rehearsal]:
    """`switches` has what the running controller knows of each switch, if there is one."""
    with TemporaryDirectory(prefix="spillway-") as folder:
        copy = Path(folder) / site.store_path.name
        with closing(_open_copy(site.store_path, copy)) as store:
            found = _take_as_reloaded(store)
            controller = Controller(replace(site, store_path=copy), store)
            try:
                controller.restore()
                _meet_switches(controller, switches or {})
                yield Rehearsal(controller, store, found)
            finally:
                await controller.shunts.stop()


def _open_copy(path: Path, copy: Path) -> Store:
    try:
        # Reading a store that is closed would leave SQLite's working files beside it.
        if Path(f"{path.resolve()}-wal").exists():
            with closing(open_to_read(path)) as source, closing(sqlite3.connect(copy)) as target:
                source.backup(target)
        elif path.exists():
            shutil.copyfile(path, copy)
        # What a full disk has kept out of the store overrules it.
        if (spare := Path(f"{path}.spare")).exists():
            shutil.copyfile(spare, f"{copy}.spare")
        return Store(copy)
    except StoreError as error:
        raise StoreError(str(error).replace(str(copy), str(path))) from None
    except (OSError, sqlite3.Error) as error:
        why = error.strerror if isinstance(error, OSError) else error
        raise StoreError(f"{path}: cannot copy the store: {why}") from None


def _take_as_reloaded(store: Store) -> set[Key]:
    """A start ends the shunts that rest on a reporter, whatever the config. A reload does not."""
    records = store.live()
    for record in records:
        if (shunt := record.shunt) and shunt.request.feed:
            request = shunt.request.model_copy(
                update={"feed": None, "watched": False, "watched_hosts": [], "watched_for": 0.0}
            )
            store.save([(replace(record, shunt=replace(shunt, request=request)), None)])
    return {record.key for record in records}


def _meet_switches(controller: Controller, switches: Mapping[str, SwitchStatus]) -> None:
    dialects = {dialect.name: dialect() for dialect in DIALECTS.values()}
    for name, status in switches.items():
        switch = controller.switches[name]
        found = Capabilities(**dict.fromkeys(status.lacks, False))
        switch.assume(dialects.get(status.openflow or ""), found)
        controller.abilities_changed(switch)
