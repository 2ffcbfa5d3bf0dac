"""Load a member's rules: the controller's ruleset, and the guard on the link between members."""

import hashlib
import logging
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from time import monotonic

from spillway.api.firewall import MemberConfig, digest_of
from spillway_firewall import host, port_reuse
from spillway_firewall.cluster import conntrackd, handshakes
from spillway_firewall.config import ClusterConfig

log = logging.getLogger(__name__)

# The name of an empty table records what is loaded. A flush removes it along with the rules.
_RULESET_MARKER, _GUARD_MARKER = "spillway_ruleset_", "spillway_guard_"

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


class RulesetLoader:
    """Loads the rules that a member lacks. Its methods run `nft`, so call them in a thread."""

    def __init__(self, settings: ClusterConfig) -> None:
        # This is the digest of the controller's ruleset that is in force, or None.
        self.running: str | None = None
        self.problem: str | None = None
        self._settings = settings
        self._refused: str | None = None
        self._retry_at = 0.0
        self._saved: str | None = None

    def enforce(self, config: MemberConfig, ruleset: str | None) -> bool:
        """Load the rules that are missing, and return whether there were any."""
        if not self._settings.is_member:
            return False
        tables = host.nft("list", "tables")
        self.running = (
            found[1] if (found := re.search(rf"{_RULESET_MARKER}(\w+)", tables)) else None
        )
        guard, marker = self._guard(config)
        if self._settings.take_ruleset and self._replace(ruleset, guard + marker):
            return True
        if guard and marker.split()[-1] not in tables:
            old = "".join(
                f"delete table inet {t}\n" for t in re.findall(rf"{_GUARD_MARKER}\w+", tables)
            )
            host.nft("-f", "-", stdin=old + guard + marker)
            return True
        return False

    def _guard(self, config: MemberConfig) -> tuple[str, str]:
        """Return the rules that admit only other members to the replication ports, and a marker.
        conntrackd needs them because it has no authentication.
        """
        if self._settings.interface is None:
            return "", ""
        guard = _GUARD.format(
            ports=f"{conntrackd.PORT}, {handshakes.PORT}",
            interface=self._settings.interface,
            members=", ".join(map(str, config.members)),
        )
        return (
            guard,
            f"add table inet {_GUARD_MARKER}{hashlib.sha256(guard.encode()).hexdigest()[:8]}\n",
        )

    def _replace(self, ruleset: str | None, guard: str) -> bool:
        if ruleset is None:
            self.problem = (
                "the agent takes its ruleset from the controller, whose config names none"
            )
            return False
        if must_load := (digest := digest_of(ruleset)) != self.running:
            if digest == self._refused and monotonic() < self._retry_at:
                return False
            try:
                _load(ruleset, guard)
            except host.HostError as error:
                self._refused, self._retry_at = digest, monotonic() + _RETRY_AFTER
                self.problem = (
                    f"the agent keeps its old rules, since the controller's are bad: {error}"
                )
                log.error("%s", self.problem)
                return False
            self.running = digest
            log.info("the agent loaded the controller's ruleset, %s", digest[:12])
        if self._saved != digest:
            try:
                _save(_saved_path(self._settings), ruleset)
            except OSError as error:
                self.problem = f"the agent cannot save its ruleset: {error}; see cluster.state_dir"
                return must_load
        self._saved, self.problem = digest, None
        return must_load


def restore(settings: ClusterConfig, tables: Iterable[str]) -> bool:
    """Load the saved ruleset unless one from the controller is loaded. Return whether it did."""
    if any(table.startswith(_RULESET_MARKER) for table in tables):
        return False
    path = _saved_path(settings)
    try:
        _load(path.read_bytes().decode(), "")
    except FileNotFoundError:
        return False
    except (OSError, ValueError, host.HostError) as error:
        log.error("the agent cannot load the saved ruleset %s: %s", path, error)
        return False
    log.info("the agent loaded the saved ruleset %s", path)
    return True


def _load(ruleset: str, guard: str) -> None:
    """Load a ruleset in one transaction.

    No packet sees half of it, and a bad one changes nothing.
    """
    marker = f"add table inet {_RULESET_MARKER}{digest_of(ruleset)}"
    whole = f"flush ruleset; {ruleset}\n{marker}\n{guard}{port_reuse.RULES}"
    host.nft("--check", "-f", "-", stdin=whole)
    host.nft("-f", "-", stdin=whole)


def _saved_path(settings: ClusterConfig) -> Path:
    return Path(settings.state_dir) / "ruleset.nft"


def _save(path: Path, ruleset: str) -> None:
    """Save a ruleset atomically, so that a power cut leaves either the old file or the new one."""
    fresh = path.with_suffix(".new")
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with fresh.open("wb") as file:
            file.write(ruleset.encode())
            file.flush()
            os.fsync(file.fileno())
        fresh.replace(path)
    except OSError:
        # Delete the old ruleset, because it may allow what is now forbidden.
        with suppress(OSError):
            path.unlink()
        raise
