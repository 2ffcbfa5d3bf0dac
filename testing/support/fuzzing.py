"""Helpers for the fuzzing tests. FUZZ=N runs N times as many examples, from a new seed."""

import asyncio
import hashlib
import logging
import os

from hypothesis import Phase, given, note, settings
from hypothesis import strategies as st

from support import sites

EFFORT = int(os.environ.get("FUZZ", "1"))
TIMEOUT = 30.0

# A client for each role.
CLIENTS = {
    "operator": "admin",
    "client": "zeek",
    "reader": "viewer",
    "firewall": "fw1",
    "reporter": "node",
}


def _digest(client):
    return hashlib.sha256(sites.token_of(client).encode()).hexdigest()


SITE = (
    sites.with_early_bypass(sites.CLUSTER)
    .replace("1" * 64, _digest("fw1"))
    .replace('role = "firewall"', 'role = "firewall"\ndomains = ["campus"]')
    + sites.SECOND_DOMAIN
    + f"""
[clients.node]
role = "reporter"
token_sha256 = "{_digest("node")}"
addresses = ["192.0.2.10"]
report_to = "zeek"
"""
)


def bearer(client):
    return {"Authorization": f"Bearer {sites.token_of(client)}"}


async def fuzz(strategy, check, examples):
    """Await `check` for each example on this event loop, while Hypothesis runs in a thread."""
    loop = asyncio.get_running_loop()

    # The controller keeps what it is told, so a failure need not shrink to one that repeats.
    @settings(
        max_examples=examples * EFFORT,
        derandomize=EFFORT == 1,
        phases=[Phase.generate],
        report_multiple_bugs=False,
    )
    @given(strategy)
    def each(example):
        note(repr(example)[:2000])
        work = asyncio.wait_for(check(example), TIMEOUT)
        asyncio.run_coroutine_threadsafe(work, loop).result(2 * TIMEOUT)

    await asyncio.to_thread(each)


def assert_no_crash(caplog):
    for record in caplog.get_records("call"):
        assert not record.exc_info, logging.Formatter().format(record)


def damaged(data):
    """Return a strategy that changes, removes or inserts a few of these bytes."""
    patch = st.binary(max_size=8) | st.sampled_from([b"\0", b"\xff", b"\xff" * 8, b"\0" * 8])
    edits = st.tuples(st.integers(0, len(data)), st.sampled_from([None, None, 0, 1, 8, 64]), patch)

    def apply(chosen):
        edited = bytearray(data)
        for at, length, new in chosen:
            edited[at : at + (len(new) if length is None else length)] = new
        return bytes(edited)

    return st.lists(edits, min_size=1, max_size=3).map(apply)
