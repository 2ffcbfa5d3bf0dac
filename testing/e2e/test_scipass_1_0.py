"""The `/scipass` routes on OpenFlow 1.0, which SciPass's own sites ran."""

import aiohttp
import pytest

from support import sites
from support.fuzzing import bearer

pytestmark = pytest.mark.lab

FLOW = {"nw_src": "192.0.2.10", "nw_dst": "198.51.100.20", "tp_src": 40000, "tp_dst": 50000}
IPV6 = FLOW | {"nw_src": "2001:db8:1::10", "nw_dst": "2001:db8:2::20"}


async def test_flows_are_installed_and_listed_as_the_switch_has_them(harness):
    harness.protocols = "OpenFlow10"
    await harness.start(
        sites.with_keys(sites.TOML, "switches.border", "allow_syn = true")
        + "[scipass]\nenabled = true\n"
    )
    url = "http://127.0.0.1:8080/scipass/"
    async with aiohttp.ClientSession(url, headers=bearer("admin")) as session:

        async def call(path, body=None):
            async with session.request("PUT" if body else "GET", path, json=body) as response:
                return await response.json()

        for route in ("flows/good_flow", "flows/bad_flow"):
            refused = await call(route, IPV6)
            assert (refused["success"], "IPv6" in refused["reason"]) == (0, True)
        assert harness.shunt_flows() == []

        assert await call("flows/good_flow", FLOW) == {"success": 1}
        good = await call("flows/get_good_flows")
        assert [(row["header"]["phys_port"], row["actions"]) for row in good] == [
            (1, [{"type": "output", "port": "3"}]),
            (3, [{"type": "output", "port": "1"}]),
        ]
        assert len(harness.shunt_flows()) == 2

        assert await call("flows/bad_flow", FLOW | {"tp_src": 1}) == {"success": 1}
        dropping = [flow for flow in harness.shunt_flows() if flow.endswith("actions=drop")]
        assert len(await call("flows/get_bad_flows")) == len(dropping) > 0
        assert len(await call("switch/1/flows")) == len(harness.packet_flows())
        [switch] = await call("switches")
        assert (switch["is_active"], [port["name"] for port in switch["ports"]]) == (
            True,
            ["border"],
        )
