"""A block that would cut off much of the site or of the Internet needs the flag `wide`."""

import asyncio

import pytest

from spillway.api import messages as m
from spillway.api.messages import Refusal
from support import sites
from support.commands import spillway
from support.sites import block

pytestmark = pytest.mark.lab

LAX = "widest_block_ipv4 = 1\nwidest_block_ipv6 = 1"
LAX_SITE = sites.with_keys(sites.with_keys(sites.TOML, "clients.admin", LAX), "clients.other", LAX)


async def reason(client, prefix, **options):
    with pytest.raises(Refusal) as refusal:
        await client.request("wide", block(prefix, **options))
    return refusal.value.reason


async def test_an_operator_blocks_the_campus_only_by_saying_so(harness):
    await harness.start()
    for prefix in ("192.0.2.0/24", "192.0.0.0/8", "192.0.2.64/26", "2001::/16", "2001:db8:1::/50"):
        said = await spillway(f"shunts add block {prefix}", status=1)
        assert "a local prefix of campus" in said
        assert "--wide" in said
    for prefix in ("0.0.0.0/0", "0.0.0.0/1", "128.0.0.0/1", "::/0"):
        assert "widest_block_ipv" in await reason(harness.admin, prefix)
    assert harness.shunt_flows() == []
    await spillway("shunts add block 10.0.0.0/8")
    await spillway("shunts add block 192.0.2.0/24 --wide")
    await harness.stop()
    await harness.start()
    assert any("nw_src=192.0.2.0/24" in entry for entry in harness.shunt_flows())
    await harness.other.request("host", block("192.0.2.10"))


async def test_a_lax_config_does_not_let_a_client_block_everything(harness):
    await harness.start(LAX_SITE)
    assert "50% of the IPv4 Internet" in await reason(harness.admin, "0.0.0.0/1")
    assert "100% of 192.0.2.0/25" in await reason(harness.admin, "128.0.0.0/1")
    assert "50% of the IPv6 Internet" in await reason(harness.other, "3000::/4")
    assert "operator's token" in await reason(harness.other, "192.0.2.0/24", wide=True)
    # NetControl's drops and the agent's blocks come like this.
    async with harness.other.stream() as stream:
        await stream.receive()
        await stream.send(m.RequestOp(id="a", shunt=block("192.0.2.0/25")))
        assert (await stream.receive()).code == "too_wide"
    assert harness.shunt_flows() == []


async def test_a_clients_default_limit_does_not_let_it_block_a_site_of_one_ipv6_subnet(harness):
    await harness.start(sites.TOML.replace("2001:db8:1::/49", "2001:db8:1::/64"))
    assert "100% of 2001:db8:1::/64" in await reason(harness.other, "2001:db8:1::/64")


@pytest.mark.parametrize(
    ("pieces", "fit"),
    [
        ([f"192.0.2.{8 * n}/29" for n in range(16)], 3),
        ([f"192.0.2.{n}" for n in range(40)], 31),
        ([f"{n}.0.0.0/8" for n in range(1, 81)], 63),
    ],
    ids=["subnets", "hosts", "the Internet"],
)
async def test_pieces_add_up_even_at_once_and_across_restarts(harness, pieces, fit):
    await harness.start()
    asked = (harness.admin.request(f"p{n}", block(piece)) for n, piece in enumerate(pieces))
    answers = await asyncio.gather(*asked, return_exceptions=True)
    refused = [p for p, answer in zip(pieces, answers, strict=True) if isinstance(answer, Refusal)]
    assert len(await harness.admin.shunts()) == len(pieces) - len(refused) == fit
    assert await harness.reload()
    assert "together with the blocks" in await reason(harness.admin, refused[0])
    await harness.stop()
    await harness.start()
    assert "together with the blocks" in await reason(harness.admin, refused[0])
    await harness.admin.revoke((await harness.admin.shunts())[0].id)
    assert (await harness.admin.request("now", block(refused[0]))).status == "installed"


async def test_an_address_that_is_blocked_twice_counts_once(harness):
    await harness.start()
    for n, prefix in enumerate(["192.0.2.0/28", "192.0.2.0/28", "192.0.2.0/29", "192.0.2.8/29"]):
        await harness.admin.request(f"p{n}", block(prefix))
    await harness.admin.request("more", block("192.0.2.16/29"))
    assert "25% of 192.0.2.0/25" in await reason(harness.admin, "192.0.2.24/29")
