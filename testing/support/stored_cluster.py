"""A cluster for the harness, whose members are active by the store although they have no agents."""

from spillway.interfaces.store import ClusterRecord
from spillway.model.slots import SlotAssignment, assign_slots
from spillway.storage.sqlite import open_store
from support import sites

# The members are on ports that `cables` has: fw1 on 4 and 5, fw2 on 8 and 9.
CLUSTER = (
    sites.CLUSTER.replace(", suricata-1 = 8", "")
    .replace("lan_port = 20, wan_port = 30", "lan_port = 4, wan_port = 5")
    .replace("lan_port = 21, wan_port = 31", "lan_port = 8, wan_port = 9")
    .replace("cluster]\n", 'cluster]\nactive = 2\nslots = 4\nsilence = "1h"\n')
)
NO_GROUPS = sites.with_keys(CLUSTER, "switches.border", "groups = false")


async def store_active_members(harness):
    domain = sites.config(CLUSTER).domains["campus"]
    active = assign_slots(SlotAssignment(), ["fw2", "fw1"], 2, domain)
    slots = dict(zip(domain.slots, active.shards, strict=True))
    record = ClusterRecord(
        name="campus", slots=slots, members=active.members, drained=[], resized=None
    )
    async with open_store(harness.folder / "spillway.db") as store:
        await store.save_domain(record)
