"""Inject one fault after another into two controllers under load, and report the harm."""

import asyncio
import itertools
import random
import re
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from time import monotonic
from typing import Any, NoReturn

import click

from spillway.api.client import Client, Unreachable
from spillway.api.queries import AuditQuery
from spillway.cli.common import print_json
from spillway_lab.bench.common import sandboxed
from spillway_lab.bench.faults.checks import GRACE, SWEEP
from spillway_lab.bench.faults.relay import Relay
from spillway_lab.bench.faults.standby.clients import LONG_LIFETIME, Clients, bypass_of
from spillway_lab.bench.faults.standby.kinds import KINDS
from spillway_lab.bench.faults.standby.witness import Witness
from spillway_lab.bench.faults.summary import print_kinds, summary_of
from spillway_lab.lab import Settings
from spillway_lab.network import BRIDGE
from spillway_lab.processes import wait_for
from spillway_lab.requirements import ETCD_PACKAGES, LabError, check_machine
from spillway_lab.standby import Controller, StandbyLab, running_with_standby

DEFAULT_COUNT = 100
HARMS = "lost_blocks", "lost_holds", "undone_removals", "lost_bypasses", "overdue_bypasses"
_SETTINGS = Settings(zeek=False, max_entries=100_000, rtt_ms=0, firewall_mbps=None)
_LASTING_BYPASSES = 20
_RELAY_PORT = 6661
# A lost quorum lasts for longer than a lease.
_OUTAGE = 3.0, 5.0
_READING_INTERVAL = 0.25


class Campaign:
    def __init__(self, lab: StandbyLab, seed: int) -> None:
        self.lab, self.witness, self.readings = lab, Witness(), 0
        self.clients = Clients([each.url for each in lab.controllers.values()], lab.token, seed)
        # The addresses that each harm has come to.
        self.harms: dict[str, set[str]] = {harm: set() for harm in HARMS}
        self._lasting = [self.clients.new_address() for _ in range(_LASTING_BYPASSES)]
        self._random = random.Random(seed)

    def prepare(self, cleanup: ExitStack) -> None:
        """Put a relay between the switch and each controller, and install the lasting bypasses."""
        targets = []
        for port, controller in enumerate(self.lab.controllers.values(), _RELAY_PORT):
            relay = cleanup.enter_context(closing(Relay([port], controller.address)))
            relay.on_request, relay.on_reply = self.witness.request, self.witness.reply
            targets.append(f"127.0.0.1:{port}")
        self.lab.ovs.set_controllers(BRIDGE, ",".join(targets))
        self.lab.settled()

        async def install(client: Client) -> None:
            for address in self._lasting:
                await client.request(address, bypass_of(address, LONG_LIFETIME))

        self.lab.api(install)

    def inject(self, kind: str) -> float | None:
        """Run one fault, and return the seconds until the standby installed a bypass, if due."""
        leader, standby = self.lab.settled()
        self._wait_for_confirmations()
        took = None
        with KINDS[kind].inject(self.lab, leader, self._random):
            began = time.time()
            if KINDS[kind].replaces_leader:
                wait_for("the takeover", lambda: self._leads(standby))
                took = self._first_bypass_of(standby) - began
                # What the new leader confirms from here on, the old one must not undo.
                self._wait_for_confirmations()
            else:
                time.sleep(self._random.uniform(*_OUTAGE))
        self.lab.settled()
        self.check_leader()
        return took

    def check_leader(self) -> None:
        """Compare what was confirmed with what the leader lists."""
        clients = self.clients
        blocks, holds, removed = set(clients.blocks), set(clients.holds), set(clients.removed)
        live = {shunt.id for shunt in self.lab.api(Client.shunts)}
        live |= {hold.id for hold in self.lab.api(Client.holds).holds}
        self.harms["lost_blocks"] |= (blocks & set(clients.blocks)) - live
        self.harms["lost_holds"] |= (holds & set(clients.holds)) - live
        self.harms["undone_removals"] |= removed & live

    def check_table(self) -> None:
        """Compare what was confirmed with the switch's table. This holds even during a fault."""
        clients, began = self.clients, monotonic()
        blocks, removed = set(clients.blocks), set(clients.removed)
        table = self.lab.ovs.ofctl("--no-stats", "dump-flows", BRIDGE)
        present = set(re.findall(r"nw_src=(100\.[\d.]+)", table))
        self.harms["lost_blocks"] |= (blocks & set(clients.blocks)) - present
        self.harms["undone_removals"] |= removed & present
        self.harms["lost_bypasses"] |= set(self._lasting) - present
        overdue = (a for a in present if clients.deadlines.get(a, began) + GRACE + SWEEP < began)
        self.harms["overdue_bypasses"].update(overdue)
        self.readings += 1

    def _leads(self, controller: Controller) -> bool:
        with suppress(Unreachable):
            election = self.lab.status_of(controller).election
            return election is not None and election.leads
        return False

    def _first_bypass_of(self, leader: Controller) -> float:
        """Return when this leader first installed a bypass, from its own audit trail."""

        async def ask() -> float | None:
            async with Client(leader.url, self.lab.token) as client:
                elected = await anext(client.audit(AuditQuery(event="elected", limit=1)))
                query = AuditQuery(event="installed", since=elected.at)
                events = client.audit(query)
                return min([e.at async for e in events if "bypass" in e.detail], default=None)

        return wait_for("the new leader's first bypass", lambda: asyncio.run(ask()))

    def _wait_for_confirmations(self) -> None:
        answers = self.clients.answers
        before = answers.copy()
        wait_for(
            "a block and a hold to be confirmed",
            lambda: all(
                answers[placed] + answers[removed] > before[placed] + before[removed]
                for placed, removed in (("block", "revoke"), ("hold", "release"))
            ),
        )


def measure(kinds: Sequence[str], count: int, seed: int) -> dict[str, Any]:
    order = list(itertools.islice(itertools.cycle(kinds), count))
    random.Random(seed).shuffle(order)
    takeovers, began, stop = defaultdict(list), monotonic(), threading.Event()
    with running_with_standby(_SETTINGS) as lab, ExitStack() as cleanup:
        campaign = Campaign(lab, seed)
        campaign.prepare(cleanup)

        def watch_table() -> None:
            while not stop.wait(_READING_INTERVAL):
                campaign.check_table()

        pool = cleanup.enter_context(ThreadPoolExecutor())
        cleanup.callback(stop.set)
        jobs = pool.submit(asyncio.run, campaign.clients.run(stop.is_set)), pool.submit(watch_table)
        for number, kind in enumerate(order, 1):
            try:
                takeovers[kind].append(took := campaign.inject(kind))
            except (LabError, Unreachable) as error:
                logs = "\n".join(each.daemon.output()[-3000:] for each in lab.controllers.values())
                raise LabError(
                    f"in fault {number}, {kind}: {error}. The logs end:\n{logs}"
                ) from None
            verdict = "the leader went on" if took is None else f"taken over after {took:.1f} s"
            click.echo(f"{number}/{count} {kind}: {verdict}", err=True)
            for job in jobs:
                if job.done():
                    raise LabError(f"the load or the table's reader has ended: {job.exception()!r}")
    changes = campaign.witness.changes
    return {
        "faults": count,
        "changes_by_two_controllers": changes["by_another"],
        **{harm: len(addresses) for harm, addresses in campaign.harms.items()},
        "seed": seed,
        "seconds": round(monotonic() - began),
        "kinds": {kind: summary_of("takeover", takeovers[kind]) for kind in kinds if kind in order},
        "changes_by_the_leader": changes["by_master"],
        "changes_fenced": changes["fenced"],
        "answers": dict(campaign.clients.answers),
        "table_readings": campaign.readings,
        "findings": {harm: sorted(found) for harm, found in campaign.harms.items() if found},
    }


def run(kinds: Sequence[str], count: int, seed: int, as_json: bool) -> NoReturn:
    with sandboxed():
        check_machine(ETCD_PACKAGES)
        result = measure(kinds, count, seed)
    if as_json:
        print_json(result)
    else:
        _show(result)
    sys.exit(1 if result["changes_by_two_controllers"] or result["findings"] else 0)


def _show(result: dict[str, Any]) -> None:
    print_kinds("takeover", result["kinds"], "none")
    click.echo(
        "\n{faults} faults in {seconds} s with seed {seed}:\n"
        "{changes_by_two_controllers} changes of the switch by a replaced leader, "
        "{lost_blocks} lost blocks, {lost_holds} lost holds, {undone_removals} undone removals, "
        "{lost_bypasses} lost bypasses, {overdue_bypasses} overdue bypasses.\n"
        "The switch took {changes_by_the_leader} changes from the leader, and refused "
        "{changes_fenced} from a replaced one. Its table was read {table_readings} times.".format(
            **result
        )
    )
    click.echo("Answers: " + ", ".join(f"{n} {name}" for name, n in result["answers"].items()))
