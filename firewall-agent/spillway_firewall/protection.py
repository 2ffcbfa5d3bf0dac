"""Keep the firewall from being open: at boot, and whenever its rules or settings change."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import closing
from typing import NoReturn

from spillway_firewall import host, netlink, reopening
from spillway_firewall.cluster import rulesets
from spillway_firewall.config import ClusterConfig
from spillway_firewall.coverage import Ruleset

log = logging.getLogger(__name__)

_LOOK_EVERY, _RETRY_AFTER = 0.25, 5.0
_GET_GENERATION, _GENERATION = 0xA10, 1
_CLOSED = "spillway_closed"
_CLOSE = f"""
table bridge {_CLOSED} {{
    chain forward {{ type filter hook forward priority filter; policy drop; }}
}}
"""


class Protection:
    def __init__(self, config: ClusterConfig, *, may_close: bool) -> None:
        """With `may_close`, a bridge that nothing filters forwards nothing."""
        self.filters = not config.take_ruleset
        self.problems: list[str] = []
        # Held by whoever changes the rules.
        self.lock = asyncio.Lock()
        # Set once it has first loaded its rules, or failed to.
        self.tried = asyncio.Event()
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
                self._report([f"cannot look after the firewall's rules: {error}"])
                seen = None
            self.tried.set()
            await asyncio.sleep(_LOOK_EVERY if seen else _RETRY_AFTER)

    def apply(self) -> None:
        """Runs `nft`, and so belongs in a thread."""
        ruleset = Ruleset.read()
        if self._config.take_ruleset and rulesets.restore(self._config, ruleset.tables):
            ruleset = Ruleset.read()
        self.filters, closed = ruleset.filters(), _CLOSED in ruleset.tables
        if self.filters and closed:
            host.nft("delete", "table", "bridge", _CLOSED)
            log.info("the firewall has rules, and its bridge is open again")
        elif self._may_close and not self.filters and not closed:
            host.nft("-f", "-", stdin=_CLOSE)
            closed = True
        count = sum(len(chain.rules) for chain in ruleset.chains if chain.table == reopening.TABLE)
        # What is there at the start may be an older agent's.
        if self._is_first or count != reopening.RULE_COUNT:
            host.nft("-f", "-", stdin=reopening.RULES)
            self._is_first = False
        if closed and not self.filters:
            self._report(["its bridge is closed, since no rule filters what would cross it"])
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
    """Changes whenever the nftables ruleset does."""
    with closing(netlink.Socket()) as socket:
        [answer] = socket.ask(_GET_GENERATION, 0, 0, b"")
    return answer.attributes[_GENERATION]
