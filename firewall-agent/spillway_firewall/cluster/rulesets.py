"""The rules that a member is told to have: the controller's ruleset, and the guard on its link."""

import hashlib
import json
import logging
import re
from time import monotonic

from spillway.api.firewall import Orders, digest_of
from spillway_firewall import host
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
        self._has_own_rules = False

    @property
    def filtering(self) -> bool:
        """A member that waits for the controller's rules may have none at all."""
        return not self._config.take_ruleset or self.running is not None or self._has_own_rules

    def enforce(self, orders: Orders, ruleset: str | None) -> bool:
        """Load what is missing, and say if anything was."""
        if not self._config.take_ruleset and self._config.interface is None:
            return False
        nft = host.find_program("nft", "nftables")
        tables = host.run(nft, "list", "tables")
        chains = (
            each.get("chain", {})
            for each in json.loads(host.run(nft, "--json", "list", "chains"))["nftables"]
        )
        self._has_own_rules = any(
            c.get("hook") == "forward" and c["table"] != "spillway" for c in chains
        )
        self.running = found[1] if (found := re.search(rf"{_RULESET_NOTE}(\w+)", tables)) else None
        guard, note = self._guard(orders)
        if self._config.take_ruleset and self._replace(nft, ruleset, guard + note):
            return True
        if guard and note.split()[-1] not in tables:
            old = "".join(
                f"delete table inet {t}\n" for t in re.findall(rf"{_GUARD_NOTE}\w+", tables)
            )
            host.run(nft, "-f", "-", stdin=old + guard + note)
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

    def _replace(self, nft: str, ruleset: str | None, guard: str) -> bool:
        if ruleset is None:
            self.problem = "it takes its ruleset from the controller, whose config names none"
            return False
        if (digest := digest_of(ruleset)) == self.running:
            self.problem = None
        if digest == self.running or (digest == self._refused and monotonic() < self._retry_at):
            return False
        # One transaction: no packet meets half a ruleset, and a bad one changes nothing.
        whole = f"flush ruleset; {ruleset}\nadd table inet {_RULESET_NOTE}{digest}\n{guard}"
        try:
            host.run(nft, "--check", "-f", "-", stdin=whole)
            host.run(nft, "-f", "-", stdin=whole)
        except host.HostError as error:
            self._refused, self._retry_at = digest, monotonic() + _RETRY_AFTER
            self.problem = f"it keeps its old rules, since the controller's are bad: {error}"
            log.error("%s", self.problem)
            return False
        self.running, self.problem = digest, None
        log.info("loaded the controller's ruleset, %s", digest[:12])
        return True
