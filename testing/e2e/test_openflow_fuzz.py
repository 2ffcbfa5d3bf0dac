"""Damages a second switch's messages on their way to the controller. The first is unharmed."""

import asyncio
import itertools
import struct
from collections import Counter
from contextlib import suppress

import pytest
from hypothesis import strategies as st

from spillway.api.messages import Refusal
from spillway.backends.openflow.codec import (
    ECHO_REQUEST,
    ERROR,
    FEATURES_REPLY,
    HELLO,
    PORT_STATUS,
    hello,
)
from spillway_lab.processes import run
from support import sites
from support.fuzzing import EFFORT, assert_no_crash, fuzz
from support.harness import SETTINGS
from support.raw_http import connection
from support.waiting import eventually

pytestmark = [pytest.mark.lab, pytest.mark.timeout(600 * EFFORT)]

OPENFLOW = 6653
SITE = (
    sites.TOML
    + '[switches.spare]\ndpid = "02"\n'
    + sites.SECOND_DOMAIN.replace('"border"', '"spare"')
)
ON_SPARE = sites.bypass(sites.flow(orig_h="203.0.113.9", proto="udp"))
HEADER = struct.Struct("!BBHI")
ODD = st.binary(min_size=1, max_size=4) | st.sampled_from(
    [b"\0" * 8, b"\xff" * 8, b"\0\1", b"\xff"]
)


def framed(message):
    return message[:2] + struct.pack("!H", len(message)) + message[4:]


def overwrite(at, new, start=HEADER.size):
    def damage(message):
        offset = start + at % max(1, len(message) - start)
        return (message[:offset] + new + message[offset + len(new) :])[: len(message)]

    return damage


def cut(length):
    return lambda message: framed(message[: HEADER.size + length % len(message)])


def precede(kind, body):
    """Return a damage that puts first another message of the same version and transaction."""
    return lambda message: framed(message[:1] + bytes([kind]) + message[2:8] + body) + message


OFFSETS = st.integers(0, 127) | st.integers(0, 20_000)
KINDS = st.sampled_from([ERROR, PORT_STATUS]) | st.integers(0, 30)
BODIES = st.binary(max_size=16) | st.binary(min_size=56, max_size=100)
DAMAGES = st.one_of(
    st.builds(overwrite, OFFSETS, ODD),
    st.builds(overwrite, st.integers(0, 7), ODD, st.just(0)),
    st.builds(cut, OFFSETS),
    st.builds(precede, KINDS, BODIES),
    st.sampled_from([lambda message: message * 2, lambda message: b""]),
    BODIES.map(lambda noise: lambda message: noise + message),
)


class Relay:
    """Joins the spare switch to the controller, and damages its message with the given number."""

    def __init__(self, number=None, damage=None, piece=65536):
        self.number, self.damage, self.piece = number, damage, piece
        self.damaged = asyncio.get_running_loop().create_future()

    async def run(self):
        switch, to_switch = await asyncio.open_unix_connection("/run/openvswitch/spare.mgmt")
        async with connection(OPENFLOW) as (controller, to_controller):
            up = asyncio.create_task(self._up(switch, to_controller))
            try:
                with suppress(ConnectionError):
                    while data := await controller.read(65536):
                        to_switch.write(data)
            finally:
                up.cancel()
                to_switch.transport.abort()

    async def _up(self, switch, to_controller):
        with suppress(ConnectionError, asyncio.IncompleteReadError):
            for number in itertools.count():
                message = await switch.readexactly(HEADER.size)
                message += await switch.readexactly(HEADER.unpack(message)[2] - HEADER.size)
                if number == self.number:
                    self.damaged.set_result(message[1])
                    message = self.damage(message)
                for part in (message[: self.piece], message[self.piece :]):
                    to_controller.write(part)
                    await to_controller.drain()
                    await asyncio.sleep(0)


@pytest.fixture(params=["OpenFlow13", "OpenFlow10"])
async def spare(harness, caplog, request):
    """Give the controller's object for the spare switch. Only a relay connects the two."""
    harness.protocols = request.param
    await harness.start(SITE, SETTINGS.replace("0.1s", "0.02s") + 'timeout = "30s"\n')
    border, spare = harness.switches.values()
    served, table = border.connection, harness.flows("spare")
    run("ovs-vsctl", "del-controller", "spare")
    await eventually(lambda: spare.connection is None)
    yield spare
    assert (
        await harness.admin.request("after", sites.block(domain="campus"))
    ).status == "installed"
    assert border.connection is served
    relay = asyncio.create_task(Relay().run())
    await eventually(lambda: spare.status().state in ("ready", "disputed"))
    # Damage may have taught the controller a wrong MAC address.
    await harness.admin.adopt("spare")
    await harness.until_state("ready")
    await eventually(lambda: harness.flows("spare") == table)
    relay.cancel()


async def test_damage_at_any_stage_harms_only_that_connection(harness, spare, caplog):
    ids, kinds, shunted = itertools.count(), Counter(), Counter()

    async def shunt():
        while not spare.ready:  # noqa: ASYNC110
            await asyncio.sleep(0.001)
        name = f"s{next(ids)}"
        with suppress(Refusal):
            await harness.admin.request(name, ON_SPARE)
            shunted[(await harness.admin.revoke(name)).confirmed] += 1

    async def check(example):
        relay = Relay(*example)
        running, shunting = asyncio.create_task(relay.run()), asyncio.create_task(shunt())
        await asyncio.wait([running, relay.damaged], return_when=asyncio.FIRST_COMPLETED)
        kinds[relay.damaged.result()] += 1
        # The controller may rightly be waiting for the rest of a message, so this has an end.
        await asyncio.wait([running, shunting], timeout=0.05, return_when=asyncio.FIRST_COMPLETED)
        was_ready = spare.ready
        running.cancel()
        if not was_ready:
            shunting.cancel()
        await asyncio.wait([running, shunting])
        assert shunting.cancelled() or shunting.exception() is None
        while spare.connection is not None:  # noqa: ASYNC110
            await asyncio.sleep(0.001)
        assert_no_crash(caplog)

    await fuzz(
        st.tuples(st.integers(0, 32 if spare.codec.modern else 13), DAMAGES, st.integers(1, 60)),
        check,
        60,
    )
    codec = spare.codec
    assert {HELLO, FEATURES_REPLY, codec.read_reply, codec.barrier_reply} <= set(kinds)
    assert shunted[True]
    for left in await harness.admin.shunts():
        await harness.admin.revoke(left.id)


async def test_strangers_are_dropped_and_logged_sparingly(harness, caplog):
    await harness.start()
    served = harness.switches["border"].connection
    greeting = st.sampled_from([b"", hello([1]), hello([4])])
    message = st.builds(
        lambda version, kind, xid, body: framed(HEADER.pack(version, kind, 0, xid) + body),
        *(st.sampled_from([1, 4]), KINDS | st.just(FEATURES_REPLY), st.integers(0, 3), BODIES),
    )

    async def check(example):
        async with connection(OPENFLOW) as (reader, writer):
            with suppress(OSError):
                for part in (example[0], *example[1]):
                    writer.write(part)
                    await writer.drain()
                    await asyncio.sleep(0.001)
                writer.write_eof()
                await reader.read()
        assert_no_crash(caplog)

    await fuzz(st.tuples(greeting, st.lists(message | st.binary(), max_size=4)), check, 100)
    assert 0 < caplog.text.count("dropped OpenFlow peer") < 80 * EFFORT
    assert (await harness.admin.request("after", sites.bypass())).status == "installed"
    assert harness.switches["border"].connection is served


@pytest.mark.parametrize("kind", [ECHO_REQUEST, 10], ids=["echoes", "packets"])
async def test_a_stranger_that_floods_is_dropped_at_once(harness, caplog, kind):
    await harness.start()
    async with connection(OPENFLOW) as (_, writer):
        writer.write(hello([4]) + HEADER.pack(4, kind, 8, 0) * 2000)
        await eventually(lambda: "sends too much before it is known" in caplog.text)
