"""The rules that a member is told to have: the controller's ruleset, and the guard on its link."""

import hashlib
import logging
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from time import monotonic

from spillway.api.firewall import Orders, digest_of
from spillway_firewall import host, reopening
from spillway_firewall.cluster import conntrackd, hold_peers
from spillway_firewall.config import ClusterConfig

log = logging.getLogger(__name__)

# The names of empty tables note what is loaded, and vanish with it when someone flushes it.
_RULESET_NOTE, _GUARD_NOTE = "spillway_ruleset_", "spillway_guard_"

_RETRY_AFTER = 60.0

_GUARD = """
add table inet spillway_guard
delete table inet spillway_guard
table inet spillway_guard {{
    chain input {{
        type filter hook input priority filter - 10;
        udp dport {{ {ports} }} iifname "{interface}" ip saddr {{ {members} }} return
        udp dport {{ {ports} }} drop
    }}
}}
"""


class Rulesets:
    """Its methods run `nft`, and so belong in a thread."""

    def __init__(self, config: ClusterConfig) -> None:
        # The digest of the controller's ruleset that is in force, if one is.
        self.running: str | None = None
        self.problem: str | None = None
        self._config = config
        self._refused: str | None = None
        self._retry_at = 0.0
        self._saved: str | None = None

    def enforce(self, orders: Orders, ruleset: str | None) -> bool:
        """Load what is missing, and say if anything was."""
        if not self._config.is_member:
            return False
        tables = host.nft("list", "tables")
        self.running = found[1] if (found := re.search(rf"{_RULESET_NOTE}(\w+)", tables)) else None
        guard, note = self._guard(orders)
        if self._config.take_ruleset and self._replace(ruleset, guard + note):
            return True
        if guard and note.split()[-1] not in tables:
            old = "".join(
                f"delete table inet {t}\n" for t in re.findall(rf"{_GUARD_NOTE}\w+", tables)
            )
            host.nft("-f", "-", stdin=old + guard + note)
            return True
        return False

    def _guard(self, orders: Orders) -> tuple[str, str]:
        """conntrackd believes whatever it is sent."""
        if self._config.interface is None:
            return "", ""
        guard = _GUARD.format(
            ports=f"{conntrackd.PORT}, {hold_peers.PORT}",
            interface=self._config.interface,
            members=", ".join(map(str, orders.members)),
        )
        return (
            guard,
            f"add table inet {_GUARD_NOTE}{hashlib.sha256(guard.encode()).hexdigest()[:8]}\n",
        )

    def _replace(self, ruleset: str | None, guard: str) -> bool:
        if ruleset is None:
            self.problem = "it takes its ruleset from the controller, whose config names none"
            return False
        if must_load := (digest := digest_of(ruleset)) != self.running:
            if digest == self._refused and monotonic() < self._retry_at:
                return False
            try:
                _load(ruleset, guard)
            except host.HostError as error:
                self._refused, self._retry_at = digest, monotonic() + _RETRY_AFTER
                self.problem = f"it keeps its old rules, since the controller's are bad: {error}"
                log.error("%s", self.problem)
                return False
            self.running = digest
            log.info("loaded the controller's ruleset, %s", digest[:12])
        if self._saved != digest:
            try:
                _save(_saved_path(self._config), ruleset)
            except OSError as error:
                self.problem = (
                    f"cannot save its ruleset for a reboot: {error}; see cluster.state_dir"
                )
                return must_load
        self._saved, self.problem = digest, None
        return must_load


def restore(config: ClusterConfig, tables: Iterable[str]) -> bool:
    """Load the controller's last good ruleset if none of its is loaded, and say if it was."""
    if any(table.startswith(_RULESET_NOTE) for table in tables):
        return False
    path = _saved_path(config)
    try:
        _load(path.read_bytes().decode(), "")
    except FileNotFoundError:
        return False
    except (OSError, ValueError, host.HostError) as error:
        log.error("cannot load the saved ruleset %s: %s", path, error)
        return False
    log.info("loaded the saved ruleset %s", path)
    return True


def _load(ruleset: str, guard: str) -> None:
    """In one transaction: no packet meets half a ruleset, and a bad one changes nothing."""
    note = f"add table inet {_RULESET_NOTE}{digest_of(ruleset)}"
    whole = f"flush ruleset; {ruleset}\n{note}\n{guard}{reopening.RULES}"
    host.nft("--check", "-f", "-", stdin=whole)
    host.nft("-f", "-", stdin=whole)


def _saved_path(config: ClusterConfig) -> Path:
    return Path(config.state_dir) / "ruleset.nft"


def _save(path: Path, ruleset: str) -> None:
    """After a power cut, the file is the old one or the new one, whole."""
    fresh = path.with_suffix(".new")
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with fresh.open("wb") as file:
            file.write(ruleset.encode())
            file.flush()
            os.fsync(file.fileno())
        fresh.replace(path)
    except OSError:
        # The old one may allow what is now forbidden.
        with suppress(OSError):
            path.unlink()
        raise
