"""Keep the firewall from passing traffic unfiltered, at boot and after any change of its rules."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import closing
from typing import NoReturn

from spillway_firewall import host, netlink, port_reuse
from spillway_firewall.cluster import rulesets
from spillway_firewall.config import ClusterConfig
from spillway_firewall.ruleset_audit import LoadedRuleset

log = logging.getLogger(__name__)

_POLL_INTERVAL, _RETRY_AFTER = 0.25, 5.0
_GET_GENERATION, _GENERATION = 0xA10, 1
_CLOSED = "spillway_closed"
_CLOSE = f"""
table bridge {_CLOSED} {{
    chain forward {{ type filter hook forward priority filter; policy drop; }}
}}
"""


class RuleMonitor:
    """Reloads the agent's rules when they go missing, and reports unfiltered traffic."""

    def __init__(self, config: ClusterConfig, *, may_close: bool) -> None:
        """With `may_close`, the monitor closes the bridge for as long as no rule filters it."""
        self.filters = not config.take_ruleset
        self.problems: list[str] = []
        # Any task that changes the rules takes this lock.
        self.lock = asyncio.Lock()
        # This is set after the first attempt to load the rules, even if it failed.
        self.first_check_done = asyncio.Event()
        self._config = config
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
        if self._config.take_ruleset and rulesets.restore(self._config, ruleset.tables):
            ruleset = LoadedRuleset.read()
        self.filters, closed = ruleset.filters(), _CLOSED in ruleset.tables
        if self.filters and closed:
            host.nft("delete", "table", "bridge", _CLOSED)
            log.info("the firewall has rules, and its bridge is open again")
        elif self._may_close and not self.filters and not closed:
            host.nft("-f", "-", stdin=_CLOSE)
            closed = True
        count = sum(len(chain.rules) for chain in ruleset.chains if chain.table == port_reuse.TABLE)
        # The first check always reloads these rules, because an older agent may have left its own.
        if self._is_first or count != port_reuse.RULE_COUNT:
            host.nft("-f", "-", stdin=port_reuse.RULES)
            self._is_first = False
        if closed and not self.filters:
            self._report(["the firewall has no filter rules, so its bridge is closed"])
        else:
            self._report(host.faults() + ruleset.gaps())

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
