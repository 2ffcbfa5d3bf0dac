"""`spillway status` and `spillway shunts`, against a running controller."""

import asyncio
import csv
import io
import json
import re

import pytest

from spillway.api.queries import Search
from spillway.shunts.search import search
from spillway_lab.processes import run
from spillway_lab.requirements import LabError
from support import sites
from support.commands import spillway

pytestmark = pytest.mark.lab


async def test_add_list_and_remove(harness):
    await harness.start()
    added = await spillway("shunts add bypass 192.0.2.10:41000 198.51.100.20:50000 --for 2h --id x")
    assert added.startswith("Installed admin/x: bypass tcp 192.0.2.10:41000 198.51.100.20:50000")
    await spillway("shunts add whitelist 2001:db8:1::10 [2001:db8:2::20]:443 --proto udp --id y")
    await spillway("shunts add block 203.0.113.0/24 --permanent --id z")
    listing = await spillway("shunts list")
    assert "udp [2001:db8:1::10]:* [2001:db8:2::20]:443" in listing
    assert "no end" in listing
    [block] = json.loads(await spillway("shunts list --action block --json"))
    assert (block["match"], block["deadline"]) == ({"prefix": "203.0.113.0/24"}, None)
    assert json.loads(await spillway("status --json"))["domains"][0]["shunts"] == {
        "bypass": 1,
        "whitelist": 1,
        "block": 1,
    }
    assert "ready" in await spillway("status")

    assert "Removed x" in await spillway("shunts remove x")
    assert "had already ended" in await spillway("shunts remove x")
    assert "no shunt admin/typo" in await spillway("shunts remove typo", status=1)
    assert [shunt.id for shunt in await harness.admin.shunts()] == ["y", "z"]


async def test_a_vlan_is_listed_stored_and_found(harness):
    ends = "192.0.2.10:41000 198.51.100.20:50000"
    options = {"thirty": "--vlan 30", "more": "--vlan 300", "plain": "--vlan 0", "every": ""}
    await harness.start()
    for name, option in options.items():
        await spillway(f"shunts add bypass {ends} --id {name} {option}")
    await harness.stop()
    await harness.start()

    for command in ("shunts list", "shunts history"):
        table = await spillway(command)
        assert re.search("match +vlan ", table)
        cells = dict(re.findall(rf"admin/(\w+) .*{ends} +(\w+)", table))
        assert cells == {"thirty": "30", "more": "300", "plain": "untagged", "every": "any"}
    rows = csv.DictReader(io.StringIO(await spillway("shunts history --csv")))
    assert [row["vlan"] for row in rows] == ["", "0", "300", "30"]
    [every] = json.loads(await spillway("shunts history --json --id every"))
    assert "vlan" not in every["match"]
    for vlan, name in ((30, "thirty"), (0, "plain")):
        [found] = json.loads(await spillway(f"shunts history --json --vlan {vlan}"))
        assert (found["id"], found["match"]["vlan"]) == (name, vlan)
        query, admin = Search(q=f"bypass VLAN {vlan}"), harness.controller.config.clients["admin"]
        searched = await search(harness.controller.shunts, query, admin)
        assert [shunt.id for shunt in searched.shunts] == [name]

    assert "0<=x<=4094" in await spillway(f"shunts add bypass {ends} --vlan 4095", status=2)
    assert "needs two ends" in await spillway("shunts add block 203.0.113.7 --vlan 30", status=2)


async def test_an_id_that_several_clients_use_must_be_named_in_full(harness):
    await harness.start()
    for client in (harness.zeek, harness.other):
        await client.request("a", sites.bypass())
    assert "name one of other/a, zeek/a" in await spillway("shunts remove a", status=1)
    await spillway("shunts remove other/a")
    await spillway("shunts remove a")
    assert harness.shunt_flows() == []


async def test_text_from_traffic_stays_text(harness, caplog):
    caplog.set_level("INFO")
    await harness.start()
    await harness.zeek.request("a", sites.bypass(path="/data/\x1b[2J[red]x\nforged"))
    assert "/data/\\x1b[2J[red]x\\nforged" in await spillway("shunts list")
    await harness.zeek.revoke("a", reason="one\nforged line")
    assert "one\\nforged line" in caplog.text


async def test_errors_are_plain(harness):
    assert "127.0.0.1:8653: nothing listens there" in await spillway("status", status=1)
    await harness.start()
    assert "set SPILLWAY_TOKEN" in await spillway("status", token=None, status=2)
    assert "not know this token" in await spillway("status", token="wrong-" * 4, status=1)
    assert "only a block takes a prefix" in await spillway(
        "shunts add bypass 192.0.2.0/24", status=2
    )
    assert "expected an address" in await spillway("shunts add bypass dtn:1 198.51.100.1", status=2)
    assert "65535" in await spillway("shunts add bypass 192.0.2.1:70000 198.51.100.1", status=2)
    assert "both hosts are local" in await spillway(
        "shunts add bypass 192.0.2.1 192.0.2.2", status=1
    )


async def test_a_second_controller_says_what_is_in_use(harness):
    await harness.start()
    second = harness.folder / "second.toml"
    for store, message in (
        ("spillway.db", "another controller"),
        ("2.db", "openflow.listen: cannot"),
    ):
        second.write_text(f'[store]\npath = "{store}"\n{sites.TOML}')
        with pytest.raises(LabError, match=f"failed: Error: .*{message}"):
            await asyncio.to_thread(run, "spillway", "controller", "-c", second)
