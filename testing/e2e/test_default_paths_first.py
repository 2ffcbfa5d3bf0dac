"""However many blocks there are, the default paths have their room and go first."""

import pytest

from spillway.api.messages import Refusal
from spillway_lab.processes import run
from support import sites
from support.commands import spillway
from support.proxy import ADD, GROUP_MOD, NOT_PERMITTED, flow_mod, reconnect
from support.sites import block, bypass, flow, with_keys, with_standing
from support.stored_cluster import CLUSTER, store_active_members
from support.waiting import eventually

pytestmark = pytest.mark.lab

SMALL = with_keys(sites.TOML, "switches.border", "max_entries = 700")
SMALL = with_keys(SMALL, "domains.campus", "balancer.max_prefixes = 8")


def with_a_third_port(toml, port=9):
    return toml.replace(
        "lan = [\n", f'lan = [\n{{ port = {port}, prefixes = ["203.0.113.0/24"] }},\n'
    )


WIDER = with_a_third_port(SMALL)


def limit_table(size):
    limit = f"--id=@t create Flow_Table flow_limit={size} overflow_policy=refuse"
    run("ovs-vsctl", "--", *limit.split(), "--", "set", "bridge", "border", "flow_tables:0=@t")


def blocks(count):
    return (block(f"100.64.{n // 256}.{n % 256}", permanent=True) for n in range(count))


def defaults(harness):
    return {e for e in harness.flows() if "cookie=0x5350" in e} - set(harness.shunt_flows())


async def fill_with_blocks(harness):
    await harness.start(SMALL)
    with pytest.raises(Refusal, match="table is full"):  # noqa: PT012
        for n, request in enumerate(blocks(200)):
            await harness.admin.request(str(n), request)
    limit_table(700)


@pytest.mark.usefixtures("no_samples")
async def test_a_config_whose_blocks_and_default_paths_cannot_fit_is_refused(harness):
    await fill_with_blocks(harness)
    before = harness.flows()
    assert not await harness.reload(WIDER)
    assert "switches.border.max_entries: 700 is too few" in harness.controller.reload_problem
    assert harness.flows() == before
    assert "700 is too few" in await spillway(
        f"check {harness.folder}/spillway.toml --preview", status=1
    )
    assert await harness.reload(SMALL)
    assert await harness.reload(WIDER.replace("700", "1200"))


@pytest.mark.parametrize("empty", [False, True], ids=["table kept", "table lost"])
@pytest.mark.usefixtures("no_samples")
async def test_a_controller_that_starts_with_it_still_gives_default_paths_their_room(
    harness, empty
):
    await harness.start(WIDER)
    needed = {entry.partition(" actions")[0] for entry in defaults(harness)}
    await harness.stop()
    await fill_with_blocks(harness)
    others = (f"priority=2,udp,tp_dst={n},actions=drop" for n in range(700 - len(harness.flows())))
    harness.ovs.ofctl("add-flows", "border", "-", stdin="\n".join(others))
    await harness.stop()
    if empty:
        harness.ovs.ofctl("del-flows", "border")
    await harness.start(WIDER, state="degraded")
    await eventually(lambda: sum("in_port=9" in e for e in defaults(harness)) > 5)
    await eventually(lambda: {e for e in needed if "priority=2" not in e} <= places(harness))
    assert len(harness.shunt_flows()) > 500


def places(harness):
    return {entry.partition(" actions")[0] for entry in defaults(harness)}


async def test_an_empty_switch_gets_default_paths_then_blocks_then_bypasses(harness, proxy):
    await harness.start(with_standing(sites.LARGE))
    await harness.request_many(blocks(100))
    await harness.zeek.request("pass", bypass())
    await reconnect(harness, empty=True)

    def stage(priority):
        return 1 if priority >= 7000 else 2 if priority >= 4000 or 2500 <= priority < 2600 else 0

    added = [mod.priority for mod in proxy.flow_mods if mod.command == ADD and mod.priority >= 1000]
    stages = list(map(stage, added))
    assert stages == sorted(stages)
    assert stages.count(1) == 600
    assert {0, 2} <= set(stages)


async def test_a_switch_that_refuses_a_block_gets_no_bypass(harness, proxy):
    await harness.start(with_standing())
    await harness.admin.request("stop", block("198.51.100.20", permanent=True))
    await harness.zeek.request("a", bypass())
    proxy.refuse(NOT_PERMITTED, lambda mod: mod.priority >= 7000)
    await reconnect(harness, empty=True, state="degraded")
    assert "all of its blocks" in (await harness.ended("zeek", "a")).reason
    assert not harness.shunt_flows() + standing(harness)
    assert not (await harness.admin.get("stop")).confirmed


def standing(harness):
    return [entry for entry in harness.flows() if "priority=250" in entry]


@pytest.mark.usefixtures("no_samples")
async def test_standing_bypasses_give_way_before_blocks_do(harness):
    await harness.start(with_standing())
    await harness.request_many(blocks(40))
    limit_table(len(harness.flows()))
    await harness.stop()
    await harness.start(with_standing(with_a_third_port(sites.TOML)), state="degraded")
    await eventually(lambda: sum("in_port=9" in e for e in defaults(harness)) > 5)
    assert not standing(harness)


@pytest.mark.usefixtures("no_samples")
async def test_bypasses_that_just_fit_all_come_back_to_an_empty_switch(harness):
    await harness.start()
    await harness.request_many(bypass(flow(1000 + n)) for n in range(30))
    limit_table(len(harness.flows()) + 1)
    await reconnect(harness, port=6653, empty=True)
    assert len(harness.shunt_flows()) == 120


@pytest.mark.parametrize("groups", ["true", "false"])
async def test_a_failover_overtakes_the_blocks_of_a_reload(harness, cables, proxy, groups):
    toml = with_keys(CLUSTER, "switches.border", f"max_entries = 100000\ngroups = {groups}")
    await store_active_members(harness)
    await harness.start(toml)
    await reconnect(harness)
    await harness.request_many(blocks(1000))
    cluster = harness.campus.firewalls.cluster
    failed = cluster.config.members[cluster.active[0]].lan_port
    sent = []

    def watch(message):
        mod = flow_mod(message)
        if mod and mod.priority >= 7000:
            if "block" not in sent:
                cables.plug(failed, "down")
                proxy.flowing.clear()
            sent.append("block")
        elif sent and (message[1] == GROUP_MOD or (mod and mod.priority >= 1000)):
            sent.append("failover")
        return message

    proxy.to_switch = watch
    switch = harness.switches["border"]
    connection = switch.connection
    assert await harness.reload(with_a_third_port(toml, 19))
    await eventually(lambda: sent and not connection.ports[failed].up)
    proxy.flowing.set()
    await harness.until_state("ready")
    await eventually(lambda: "failover" in sent)
    assert sent.count("block") == 2000
    assert sent.index("failover") < 1000
