"""Copy a few packets on both sides of a bridging firewall, to check that it does bridge.

A *sample* is an entry that acts as the default entry beneath it does, and also copies SYNs to the
controller. Samples are not part of the wanted table: they last seconds, and need no repair.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace
from time import monotonic

from spillway.backends.openflow.actions import CONTROLLER
from spillway.backends.openflow.default_paths import egress_paths, ingress_paths_of_host
from spillway.backends.openflow.entries import (
    COOKIE_MARK_MASK,
    OPENS,
    PROTOCOLS,
    SAMPLE_IN,
    SAMPLE_MARK,
    SAMPLE_OUT,
    Band,
    Entry,
    Match,
    with_cookie,
)
from spillway.backends.openflow.switch import Switch
from spillway.model.assignment import Assignment
from spillway.model.topology import DomainConfig

# Only this many of the assignment's entries are sampled: those that have carried the most.
MAX_SAMPLED = 16
# Sampling pauses for `RENEWAL` seconds after this many copies.
MAX_COPIES = 500
RENEWAL = 5
_TIMEOUT = 2 * RENEWAL


class Sampler:
    """Samples one domain's links on one switch."""

    def __init__(self, domain: DomainConfig, switch: Switch) -> None:
        self._domain, self._switch = domain, switch
        self._samples: dict[int, Entry] = {}
        self._links: Collection[str] = ()
        self._renew_at = 0.0
        self._copies = 0

    def sample(self, links: Collection[str], assignment: Assignment) -> None:
        switch, table = self._switch, self._switch.table
        links = [link.name for link in self._domain.firewalls if link.name in links]
        if links == self._links and monotonic() < self._renew_at:
            return
        samples = {each.cookie: each for each in self._entries(links, assignment)}
        room = table.config.max_entries - table.config.reserved_entries - table.foreign_entries
        if not switch.ready or table.crowded or len(table) + len(samples) >= room:
            samples = {}
        self._replace(samples)
        self._links, self._copies, self._renew_at = links, 0, monotonic() + RENEWAL

    def withdraw(self) -> None:
        """Delete the samples, since the default entries beneath them are about to change."""
        self._replace({})
        self._renew_at = 0.0

    def count_copy(self) -> None:
        self._copies += 1
        if self._copies == MAX_COPIES:
            self._replace({})

    def _replace(self, samples: dict[int, Entry]) -> None:
        gone = {cookie: old.place for cookie, old in self._samples.items() if cookie not in samples}
        self._samples = samples
        self._switch.send_samples(gone | {c: (entry, _TIMEOUT) for c, entry in samples.items()})

    def _entries(self, links: Collection[str], assignment: Assignment) -> Iterator[Entry]:
        domain, table, found = self._domain, self._switch.table, []
        for prefix, _ in assignment.pieces if links else ():
            for path in ingress_paths_of_host(domain, prefix.network_address):
                cookie = Entry(
                    Band.ASSIGNMENT + prefix.prefixlen, path.match_local(prefix), ()
                ).cookie
                if path.link and path.link.name in links and (wanted := table.wanted(cookie)):
                    found.append((prefix, path, wanted.entry))
        found.sort(key=lambda each: table.rates.count(each[2].cookie), reverse=True)
        for prefix, path, entry in found[:MAX_SAMPLED]:
            for out in egress_paths(domain, prefix.network_address):
                if out.direction is path.direction and out.link and out.link.name in links:
                    beneath = Entry(SAMPLE_OUT, out.match_local(prefix), out.onward)
                    yield self._sample(SAMPLE_OUT, table.resolve(beneath))
            yield self._sample(SAMPLE_IN, entry)

    def _sample(self, priority: int, beneath: Entry) -> Entry:
        match: Match = replace(beneath.match, proto=PROTOCOLS["tcp"])
        if self._switch.capabilities.tcp_flags:
            match = replace(match, tcp_flags=OPENS)
        entry = Entry(priority, match, (CONTROLLER, *beneath.outputs))
        return with_cookie(entry, entry.cookie & ~COOKIE_MARK_MASK | SAMPLE_MARK)
