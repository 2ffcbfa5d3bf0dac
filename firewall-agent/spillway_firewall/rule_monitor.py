"""Keep the firewall from passing traffic unfiltered, at boot and after any change of its rules."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import closing
from typing import NoReturn

from spillway_firewall import host, netlink, port_reuse
from spillway_firewall.cluster import rulesets
from spillway_firewall.config import Config
from spillway_firewall.ruleset_audit import LoadedRuleset

log = logging.getLogger(__name__)

_POLL_INTERVAL, _RETRY_AFTER = 0.25, 5.0
_GET_GENERATION, _GENERATION = 0xA10, 1
_CLOSED = "spillway_closed"
_DROP_ALL = "{ chain forward { type filter hook forward priority filter; policy drop; }; }"


class RuleMonitor:
    """Reloads the agent's rules when they go missing, and reports unfiltered traffic."""

    def __init__(self, config: Config, *, may_close: bool) -> None:
        """With `may_close`, the monitor closes the firewall for as long as no rule filters it."""
        self.filters = not config.cluster.take_ruleset
        self.problems: list[str] = []
        # Any task that changes the rules takes this lock.
        self.lock = asyncio.Lock()
        # This is set after the first attempt to load the rules, even if it failed.
        self.first_check_done = asyncio.Event()
        self._cluster = config.cluster
        self._routed = config.routed
        self._may_close = may_close
        self._is_first = True

    async def run(self, on_change: Callable[[], None]) -> NoReturn:
        seen = None
        while True:
            try:
                if (state := (_generation(), host.settings())) != seen:
                    async with self.lock:
                        await asyncio.to_thread(self.apply)
                    seen = state
                    on_change()
            except (host.HostError, OSError) as error:
                self._report([f"the agent cannot maintain the firewall's rules: {error}"])
                seen = None
            self.first_check_done.set()
            await asyncio.sleep(_POLL_INTERVAL if seen else _RETRY_AFTER)

    def apply(self) -> None:
        """Check and repair the rules once. This runs `nft`, so async code calls it in a thread."""
        ruleset = LoadedRuleset.read()
        if self._cluster.take_ruleset and rulesets.restore(self._cluster, ruleset.tables):
            ruleset = LoadedRuleset.read()
        self.filters = ruleset.filters(routed=self._routed)
        closed = self._open_or_close(ruleset)
        count = sum(len(chain.rules) for chain in ruleset.chains if chain.table == port_reuse.TABLE)
        # The first check always reloads these rules, because an older agent may have left its own.
        if self._is_first or count != port_reuse.RULE_COUNT:
            host.nft("-f", "-", stdin=port_reuse.RULES)
            self._is_first = False
        if closed:
            effect = "it routes nothing" if self._routed else "its bridge is closed"
            self._report([f"the firewall has no filter rules, so {effect}"])
        else:
            self._report(host.faults(routed=self._routed) + ruleset.gaps(routed=self._routed))

    def _open_or_close(self, ruleset: LoadedRuleset) -> bool:
        """Add or remove the table that drops everything, and return whether it is in force."""
        present = {chain.family for chain in ruleset.chains if chain.table == _CLOSED}
        if self.filters:
            for family in present:
                host.nft("delete", "table", family, _CLOSED)
            if present:
                log.info("the firewall has rules, and is open again")
            return False
        family = "inet" if self._routed else "bridge"
        if self._may_close and family not in present:
            host.nft("-f", "-", stdin=f"table {family} {_CLOSED} {_DROP_ALL}\n")
        return self._may_close or family in present

    def _report(self, problems: list[str]) -> None:
        for problem in problems:
            if problem not in self.problems:
                log.error("%s", problem)
        if self.problems and not problems:
            log.info("everything that crosses the firewall is filtered again")
        self.problems = problems


def _generation() -> bytes:
    """Return a value that changes whenever the nftables ruleset does."""
    with closing(netlink.Socket()) as socket:
        [answer] = socket.ask(_GET_GENERATION, 0, 0, b"")
    return answer.attributes[_GENERATION]
