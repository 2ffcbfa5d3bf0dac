"""A sensor-only domain: a real controller, and two sensors with real agents and filters."""

import asyncio
import signal
import sys
import time
from contextlib import ExitStack, closing

import aiohttp
import pytest

from spillway.api.client import DEFAULT_URL, Client
from spillway.api.holds import HoldRequest
from spillway.api.messages import Refusal
from spillway.api.queries import HistoryQuery, TraceQuery
from spillway_lab.cables import ip
from spillway_lab.frames import frame_of
from spillway_lab.processes import run
from spillway_sensor import attachment
from spillway_sensor.libbpf import Mode, Program
from support import sites
from support.harness import Harness
from support.installs import AS_NOBODY
from support.sensors import agent_says, capture, start_agent
from support.sites import SENSOR_ONLY, SENSORS, block, bypass, flow
from support.waiting import eventually

pytestmark = pytest.mark.lab

FLOW, OTHER = flow(), flow(40001)
OUT, IN = frame_of(FLOW, 1000), frame_of(FLOW, 100, back=True)
# The agent's systemd unit gives it these.
_CAPABILITIES = "+net_admin,+sys_admin"


class Site(Harness):
    async def filters(self):
        return (await self.admin.status()).domains[0].filters

    async def until_filters(self, *states):
        async def reached():
            return tuple(each.state for each in await self.filters()) == states

        await eventually(reached)

    async def until_counted(self, shunt_id, out, in_):
        async def counted():
            shunt = (await self.zeek.get(shunt_id)).shunt
            return (shunt.bytes_out, shunt.bytes_in) == (out, in_) and shunt

        return await eventually(counted)

    async def command(self, *arguments):
        token = f"SPILLWAY_TOKEN={sites.token_of('admin')}"
        return await asyncio.to_thread(
            run, "env", token, "COLUMNS=200", sys.executable, "-m", "spillway", *arguments
        )


@pytest.fixture
async def site(tmp_path):
    site = Site(None, tmp_path)
    with ExitStack() as stack:
        site.taps = [stack.enter_context(capture(f"capture-{n}")) for n in (1, 2)]
        await site.start(SENSOR_ONLY)
        site.agents = []
        for name, tap in zip(SENSORS, site.taps, strict=True):
            site.agents.append(start_agent(tmp_path, name, tap.name))
            stack.callback(site.agents[-1].stop)
        try:
            await site.until_filters("ready", "ready")
            yield site
        finally:
            await site.close()


async def refusal_of(call):
    with pytest.raises(Refusal) as refused:
        await call
    return f"{refused.value.code}: {refused.value.reason}"


async def test_a_shunt_is_a_whitelist_on_every_sensor_and_never_more(site):
    outcome = await site.zeek.request("a", bypass(FLOW))
    assert (outcome.shunt.action, outcome.confirmed) == ("whitelist", True)
    assert [site.taps[0].passes(OUT), site.taps[1].passes(IN)] == [False, False]
    assert site.taps[0].passes(frame_of(OTHER))
    assert "sensor-only" in await refusal_of(site.admin.request("b", block()))
    assert "no firewall" in await refusal_of(site.zeek.request("c", bypass(OTHER, mirror=True)))
    query = TraceQuery(src=FLOW.orig_h, dst=FLOW.resp_h)
    assert "has no switch" in await refusal_of(site.admin.trace(query))
    await site.zeek.report_load("worker-1", 0.5)
    ended = (await site.zeek.revoke("a")).shunt
    assert (ended.bytes_out, ended.bytes_in, ended.bytes_complete) == (1000, 100, True)
    assert all(tap.passes(OUT) for tap in site.taps)
    assert [each.action async for each in site.admin.history(HistoryQuery())] == ["whitelist"]
    # No switch can connect to a site that has none.
    assert not run("ss", "-Htln", "sport = 6653")


async def test_rates_status_and_holds_work_as_for_a_switch(site):
    await site.zeek.request("a", bypass(flow(orig_p=None), service=True, policy="p"))

    async def measured():
        site.taps[1].send(OUT, frame_of(flow(resp_p=80), 500))
        rates = (await site.admin.status()).domains[0].rates
        preview = await site.admin.preview_hold("policy:p")
        return rates and rates.tap > rates.whitelist > 0 and preview.sensor_rate and preview

    assert (await eventually(measured)).rate == 0
    status = await site.command("status")
    assert "campus/sensor-2" in status
    assert "capture-2 (native)" in status
    assert "dpid" not in status
    assert "is valid" in await site.command("check", site.folder / "spillway.toml")
    assert "end: none" in await site.command("check", site.folder / "spillway.toml", "--preview")
    headers = {"Authorization": f"Bearer {sites.token_of('viewer')}"}
    async with aiohttp.request("GET", f"{DEFAULT_URL}/metrics", headers=headers) as reply:
        assert 'filter_entries{domain="campus",sensor="sensor-1"} 1.0' in await reply.text()
    assert (await site.admin.hold("h", HoldRequest(target="policy:p", duration=60))).confirmed
    assert site.taps[1].passes(OUT)
    assert (await refusal_of(site.zeek.request("b", bypass(policy="p")))).startswith("held")


async def test_an_idle_shunt_ends_and_a_second_on_its_entry_has_only_its_own_bytes(site):
    await site.zeek.request("first", bypass(FLOW))
    site.taps[0].send(OUT)
    await site.until_counted("first", 1000, 0)
    await site.zeek.request("second", bypass(FLOW, idle_timeout=2))
    site.taps[0].send(IN)
    ended = await site.ended("zeek", "second")
    assert (ended.end_code, ended.shunt.bytes_out, ended.shunt.bytes_in) == ("idle", 0, 100)
    await site.until_counted("first", 1000, 100)
    assert not site.taps[0].passes(OUT)


async def test_restarts_of_the_agent_and_the_controller_lose_no_shunt_and_no_byte(site):
    await site.zeek.request("a", bypass(FLOW))
    tap, agent = site.taps[0], site.agents[0]
    sent, first = 0, tap.programs
    for number in (signal.SIGKILL, signal.SIGTERM):
        agent.stop(number)
        await site.until_filters("disconnected", "ready")
        agent.start()

        async def back():
            nonlocal sent
            assert not tap.passes(OUT)
            sent += 1000
            return (await site.filters())[0].state == "ready"

        await eventually(back)
    assert tap.programs != first
    await site.until_counted("a", sent, 0)
    await site.stop()
    assert not tap.passes(IN)
    await site.start(SENSOR_ONLY)
    assert (await site.until_counted("a", sent, 100)).bytes_complete


async def test_a_shunt_ends_on_time_with_the_agent_and_the_controller_dead(site):
    await site.zeek.request("long", bypass(OTHER))
    deadline = (await site.zeek.request("short", bypass(FLOW, lifetime=3))).shunt.deadline
    site.agents[0].stop()
    await site.stop()
    await asyncio.sleep(deadline - time.time() + 0.01)
    assert site.taps[0].passes(OUT)
    assert not site.taps[0].passes(frame_of(OTHER))


async def test_a_sensor_that_is_away_stops_no_other_and_confirms_nothing(site):
    await site.zeek.request("old", bypass(OTHER))
    site.agents[0].process.send_signal(signal.SIGSTOP)
    # This waits until the silent agent is given up.
    assert not (await site.zeek.request("new", bypass(FLOW))).confirmed
    assert not site.taps[1].passes(OUT)
    [domain] = (await site.admin.status()).domains
    assert "not connected: sensor-1" in domain.problem
    assert (domain.rates, domain.filters[0].entries) == (None, None)
    async with aiohttp.request("GET", f"{DEFAULT_URL}/readyz") as reply:
        assert reply.status == 503
    ended = await site.zeek.revoke("old")
    assert (ended.confirmed, ended.shunt.bytes_complete) == (False, False)
    site.agents[1].stop()
    await site.until_filters("disconnected", "disconnected")
    assert (await refusal_of(site.zeek.request("none", bypass(flow(1))))).startswith("unavailable")
    site.agents[0].process.send_signal(signal.SIGCONT)
    await site.until_filters("ready", "disconnected")
    assert site.taps[0].passes(frame_of(OTHER))
    assert not site.taps[0].passes(OUT)


async def test_a_filter_that_is_taken_off_comes_back_with_the_next_agent(site):
    await site.zeek.request("a", bypass(FLOW))
    ip(None, "link set capture-1 xdp off")
    agent = site.agents[0]
    await eventually(lambda: agent.process.poll() == 1)
    assert agent.has_said("the filter has been taken off capture-1")
    await site.until_filters("disconnected", "ready")
    agent.start()
    await site.until_filters("ready", "ready")
    assert not site.taps[0].passes(OUT)
    assert not (await site.zeek.get("a")).shunt.bytes_complete


async def test_the_filter_leaves_an_interface_that_gets_an_address(site):
    await site.zeek.request("a", bypass(FLOW))
    ip(None, "address add 203.0.113.1/24 dev capture-1")
    await eventually(lambda: site.agents[0].process.poll() == 1)
    assert site.agents[0].has_said("has the address 203.0.113.1")
    assert not site.taps[0].programs


async def test_a_sensor_that_leaves_the_config_drops_nothing_more(site):
    await site.zeek.request("a", bypass(FLOW))
    assert not await site.reload(sites.PASSIVE)
    assert "only a restart" in site.controller.reload_problem
    assert await site.reload(SENSOR_ONLY[: SENSOR_ONLY.index("[clients.sensor-2]")])
    await eventually(lambda: site.taps[1].passes(OUT))
    assert not site.taps[0].passes(OUT)
    assert (await site.zeek.get("a")).confirmed


async def test_a_sensors_token_does_nothing_else_and_no_other_runs_a_filter(site):
    async with Client(DEFAULT_URL, sites.token_of("sensor-1")) as sensor:
        for call in (sensor.status(), sensor.shunts(), sensor.request("a", bypass())):
            assert "may only run a sensor's filter" in await refusal_of(call)
    assert 'role = "sensor"' in await refusal_of(site.admin.sensor_stream().__aenter__())


async def test_the_agent_works_as_its_units_user_and_has_an_interface_to_itself(site):
    said = await asyncio.to_thread(agent_says, "detach", "capture-1", status=1)
    assert "an agent is running on capture-1" in said
    await site.zeek.request("a", bypass(FLOW))
    site.agents[0].stop()
    await site.until_filters("disconnected", "ready")
    # The checkout and its Python may be in root's home.
    keys = f"{_CAPABILITIES},+dac_read_search"
    mount = 'mount -t proc -o subset=pid proc /proc && exec "$@"'
    bare_proc = "unshare", "--mount", "sh", "-c", mount, "sh"
    under = *bare_proc, *AS_NOBODY, f"--inh-caps={keys}", f"--ambient-caps={keys}"
    agent = start_agent(site.folder, "sensor-1", "capture-1", under=under)
    try:
        await site.until_filters("ready", "ready")
    finally:
        agent.stop()
    assert not site.taps[0].passes(OUT)
    assert "is taken off" in await asyncio.to_thread(agent_says, "detach", "capture-1")
    assert site.taps[0].passes(OUT)


OWN_TRAFFIC = {
    "address add 203.0.113.1/24 dev capture": "has the address 203.0.113.1",
    "route add 203.0.113.0/24 dev capture": "has the route to 203.0.113.0/24",
    "route add default dev capture": "has the route to default",
    "link add above link capture type macvlan": "above is built on capture",
}


@pytest.mark.parametrize("change", OWN_TRAFFIC)
def test_an_interface_with_the_hosts_own_traffic_is_refused(change):
    with capture("capture") as tap:
        attachment.check(["capture"])
        ip(None, change)
        with (
            pytest.raises(attachment.Unusable, match=OWN_TRAFFIC[change]),
            attachment.attach(["capture"]),
        ):
            pass
        assert not tap.programs


def test_ipv6_counts_as_own_traffic_only_beyond_the_link():
    with capture("capture"):
        run("sysctl", "-qw", "net.ipv6.conf.capture.disable_ipv6=0")
        assert "fe80" in run("ip", "address", "show", "capture")
        assert "can run" in agent_says("check", "capture")
        ip(None, "address add 2001:db8::1/64 dev capture")
        assert "has the address 2001:db8::1" in agent_says("check", "capture", status=1)


def test_other_interfaces_and_users_are_refused_with_the_cause():
    assert "no Ethernet interface" in agent_says("check", "lo", status=1)
    assert "there is no interface eth9; this host has lo" in agent_says("check", "eth9", status=1)
    reader = *AS_NOBODY, "--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"
    with capture("capture"):
        assert "that takes root" in agent_says("check", "capture", status=1, under=reader)
        ip(None, "link add above link capture type macvlan")
        assert "lose their VLAN tags" in agent_says("check", "above", status=1)


def test_someone_elses_program_is_left_alone(tmp_path):
    # The same code under another name is another's program.
    (theirs := tmp_path / "theirs.o").write_bytes(
        attachment.OBJECT.read_bytes().replace(b"spillway\0", b"somebody\0")
    )
    with capture("capture") as tap, closing(Program.load(theirs, "somebody", {})) as program:
        program.attach(attachment.index_of("capture"), Mode.GENERIC, None)
        with (
            pytest.raises(attachment.Unusable, match="someone else's XDP program, somebody"),
            attachment.attach(["capture"]),
        ):
            pass
        assert not attachment.detach("capture")
        assert tap.programs == {Mode.GENERIC: program.id}
