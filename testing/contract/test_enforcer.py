"""What the controller relies on an `Enforcer` to do."""

from time import monotonic

import pytest

from spillway.api.messages import Refusal
from support.sites import block, bypass, flow, whitelist
from support.waiting import eventually

pytestmark = pytest.mark.lab

FLOW, OTHER = flow(proto="udp"), flow(40001, proto="udp")
BLOCKED = block().model_copy(update={"match": FLOW})


async def test_a_shunt_acts_on_its_own_flow_from_its_install_until_its_removal(device):
    assert device.can_carry_out(BLOCKED) == device.domain.forwards
    cases = [(device.bypass, bypass(FLOW)), ("whitelist", whitelist(FLOW))]
    for path, request in cases + [("block", BLOCKED)] * device.domain.forwards:
        key, _ = await device.install(path, request)
        assert device.enforcer.is_installed(key)
        await device.until_path(FLOW, path)
        assert await device.path_of(OTHER) == "default"
        assert await device.enforcer.remove([key], read=True)
        assert device.enforcer.settled
        assert not device.enforcer.is_installed(key)
        await device.until_path(FLOW, "default")


async def test_no_connection_opens_through_a_bypass(device):
    if device.can_carry_out(bypass(flow())):
        await device.install("a", bypass(flow()))
        await device.until_path(flow(), device.bypass)
    else:
        assert not device.steering.capabilities.tcp_flags
    assert await device.path_of(flow(), opens=True) == "default"


async def test_a_block_beats_a_bypass_and_shunts_may_overlap(device):
    first, _ = await device.install("first", bypass(FLOW))
    await device.install("second", bypass(FLOW))
    ending = [first]
    if device.domain.forwards:
        ending.append((await device.install("block", BLOCKED))[0])
        await device.until_path(FLOW, "block")
    assert await device.enforcer.remove(ending, read=False)
    await device.until_path(FLOW, device.bypass)


async def test_the_device_keeps_a_moved_deadline_without_the_controller(device):
    shortened, _ = await device.install("shortened", bypass(FLOW))
    extended, _ = await device.install("extended", bypass(OTHER), lifetime=3)
    device.enforcer.move_deadline(extended, monotonic() + 600)
    await device.enforcer.install(extended)
    device.enforcer.move_deadline(shortened, monotonic() + 4)
    await device.enforcer.install(shortened)
    await device.stop_backend()
    await device.until_path(FLOW, "default")
    assert await device.path_of(OTHER) == device.bypass


async def test_counters_follow_the_traffic(device):
    key, counters = await device.install("a", bypass(FLOW))
    await device.until_path(FLOW, device.bypass)
    await eventually(lambda: counters.bytes_out)
    before, sent_at = counters.bytes_out, monotonic()
    for _ in range(10):
        device.send(FLOW, 1000)
    await eventually(lambda: counters.bytes_out >= before + 10_000)
    assert counters.active_at > sent_at
    assert counters.bytes_in == 0
    await eventually(lambda: device.enforcer.rate(key) is not None)


async def test_a_device_that_is_away_confirms_nothing_and_catches_up(device):
    kept, _ = await device.install("kept", bypass(FLOW))
    ended, counters = await device.install("ended", bypass(OTHER))
    await device.disconnect()
    with pytest.raises(Refusal):
        device.enforcer.check_ready()
    with pytest.raises(Refusal):
        await device.enforcer.install(kept)
    assert not await device.enforcer.remove([ended], read=True)
    assert not device.enforcer.settled
    assert not device.enforcer.is_installed(kept)
    assert not counters.complete
    await device.connect()
    assert device.enforcer.settled
    await device.until_path(OTHER, "default")
    assert await device.path_of(FLOW) == device.bypass


async def test_a_device_that_has_lost_its_state_gets_it_back(device):
    request, lifetime = (BLOCKED, None) if device.domain.forwards else (whitelist(FLOW), 600)
    _, counters = await device.install("a", request, lifetime)
    await device.disconnect()
    device.wipe()
    await device.connect()
    await device.until_path(OTHER, "default")
    assert await device.path_of(FLOW) == request.action
    assert not counters.complete


async def test_a_new_back_end_keeps_what_is_restored_and_removes_the_rest(device):
    await device.install("kept", bypass(FLOW))
    await device.install("forgotten", bypass(OTHER))
    await device.stop_backend()
    await device.start_backend()
    kept, _ = device.add("kept", bypass(FLOW), share=None)
    await device.connect()
    assert device.enforcer.is_installed(kept)
    await device.until_path(OTHER, "default")
    assert await device.path_of(FLOW) == device.bypass


async def test_a_shunt_that_finds_no_room_is_refused_or_reported(device):
    with pytest.raises(Refusal, match="share"):
        device.add("greedy", bypass(FLOW), share=0)
    device.limit_to_present_size()
    key, _ = device.add("new", bypass(FLOW))
    with pytest.raises(Refusal) as refused:
        await device.enforcer.install(key)
    assert refused.value.code == "table_full"
    await device.enforcer.remove([key], read=False)
    restored, _ = device.add("restored", bypass(FLOW), share=None)
    await eventually(lambda: restored in device.refused)
    assert not device.enforcer.is_installed(restored)
    assert await device.path_of(FLOW) == "default"
