"""The default paths and the permanent blocks, as a file for `ovs-ofctl bundle`.

Bypasses are left out, standing ones too: a file cannot know of a hold that was placed later.
"""

from spillway.api.values import Outbound
from spillway.backends.openflow.entries import Entry
from spillway.backends.openflow.table import Table
from spillway.config.load import Site
from spillway.inspect.flow_text import actions_text, buckets_text, group_text, match_text
from spillway.inspect.preview import rehearse
from spillway.inspect.switches import entries_of, openflow


class BootFile(Outbound):
    switch: str
    text: str
    entries: int
    blocks: list[str]
    warnings: list[str]


async def boot_file(site: Site, name: str) -> BootFile:
    async with rehearse(site) as (controller, _):
        switch = openflow(controller).switches[name]
        for domain in controller.domains.values():
            # An empty cluster would drop everything, or skip the firewall, until a controller came.
            if domain.firewalls.cluster:
                domain.firewalls.cluster.activate_without_heartbeats()
        table = switch.table
        entries = [entry for entry in entries_of(table) if _lasts(entry, table)]
    entries.sort(key=lambda entry: (-entry.priority, match_text(entry)))
    claims = (claim for entry in entries for claim in table.claims_on(entry.cookie))
    blocks = sorted({str(claim.key) for claim in claims if claim.deadline is None})
    lines = [
        f"# The default paths and permanent blocks of switch {name} ({switch.config.dpid:016x}).",
        "# Made by spillway check --boot-file. Load it with:",
        "#   ovs-ofctl -O OpenFlow13 bundle BRIDGE FILE",
        *(
            ",bucket=".join([f"group add_or_mod {group_text(group, ports)}", *buckets_text(ports)])
            for group, ports in sorted(table.groups.items())
        ),
        *(
            f"flow add cookie={e.cookie:#x},{match_text(e)} actions={actions_text(e)}"
            for e in entries
        ),
    ]
    absent = f"there is no store at {site.store_path}, so the file has no blocks"
    return BootFile(
        switch=name,
        text="\n".join(lines) + "\n",
        entries=len(entries),
        blocks=blocks,
        warnings=[] if site.store_path.exists() else [absent],
    )


def _lasts(entry: Entry, table: Table) -> bool:
    if claims := table.claims_on(entry.cookie):
        return any(claim.deadline is None for claim in claims)
    return entry.counts_as is None
