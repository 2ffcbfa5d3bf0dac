"""How long a change of policy takes to end a bypass, in a zeekctl cluster with two workers.

Run from a checkout, as root, after `make test` has installed what it needs:

    PYTHONPATH=testing .venv/bin/python testing/bench/policy_changes.py [TRIALS]

Each time runs from the write of the file until `ovs-ofctl` no longer shows the bypass.
"""

import random
import statistics
import sys
import tempfile
import time
from functools import partial
from ipaddress import ip_address
from pathlib import Path

from spillway_lab import sandbox
from spillway_lab.lab import ALLOWED, Settings, running
from spillway_lab.network import REMOTE
from spillway_lab.processes import wait_for
from support.live_policy import LivePolicy
from support.transfers import entries_of, slow_download
from support.zeekctl import CLUSTER, installed_site

MANY = [f"{ip_address(0x0A000000 + 16 * n)}/28" for n in range(100_000)]


def seconds_to_end(download, change):
    wait_for("the bypass", lambda: entries_of(download), 60)
    # The files are polled, so a change should fall anywhere in a poll's period.
    time.sleep(1.5 + random.random())
    change()
    start = time.monotonic()
    while entries_of(download) and time.monotonic() < start + 30:
        time.sleep(0.01)
    return time.monotonic() - start


def measure(name, trials, download, change, undo):
    times = []
    for _ in range(trials):
        undo()
        times.append(seconds_to_end(download, change))
    undo()
    print(
        f"{name}: median {statistics.median(times):.2f} s, longest {max(times):.2f} s", flush=True
    )


def main(trials):
    with (
        tempfile.TemporaryDirectory() as folder,
        installed_site(Path(folder)) as site,
        running(Settings(zeek=False)),
    ):
        policy = LivePolicy(Path(folder))
        with site.deployed(CLUSTER, local=policy.script()):
            for others in (MANY[:1], MANY):
                change = partial(policy.set_list, *others)
                undo = partial(policy.set_list, *others, REMOTE.ipv4)
                with slow_download(ALLOWED / "list", 100_000_000) as download:
                    if others is MANY:
                        print(f"100,000 new entries: {seconds_to_end(download, change):.2f} s")
                    measure(f"A list of {len(others) + 1:,}", trials, download, change, undo)
            change = partial(policy.set_options, partners="[2001:db8:9::]/48")
            undo = partial(policy.set_options, partners=f"[{REMOTE.ipv6}]/128")
            with slow_download(ALLOWED / "option", 100_000_000, ipv6=True) as download:
                measure("An option in a config file", trials, download, change, undo)

            def unlist():
                policy.set_intel(removed=[REMOTE.ipv4])

            with slow_download(ALLOWED / "intel", 100_000_000) as download:
                change = partial(policy.set_intel, REMOTE.ipv4)
                measure("An indicator in a feed", trials, download, change, unlist)


if __name__ == "__main__":
    if not sandbox.is_inside():
        sys.exit(sandbox.run([sys.executable, *sys.argv]))
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 10)
