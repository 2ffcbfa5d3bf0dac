"""What the controller relies on a `Steering` to do, on a device that steers traffic."""

import pytest

from spillway.interfaces.steering import DeviceLost
from spillway.model.assignment import Piece, Step
from spillway.model.capabilities import Capabilities
from support import sites
from support.model import first_coverage
from support.sites import flow

pytestmark = pytest.mark.lab

ASSUMED = Capabilities().allowed_by(sites.config().switches["border"])
FLOW = flow(proto="udp")
COVERAGE = first_coverage(sites.config().domains["campus"])
PIECE = COVERAGE.assignment.piece_of(FLOW.orig_h)
MOVED = Piece(PIECE.prefix, "b" if PIECE.group == "a" else "a")


@pytest.fixture(params=["openflow-1.3", "openflow-1.0"])
def kind(request):
    return request.param


async def test_the_ports_are_known_once_the_device_has_connected(device):
    assert "ports" in device.events
    assert ("capabilities" in device.events) == (device.steering.capabilities != ASSUMED)
    assert device.steering.port_is_up(1)
    assert not device.steering.port_is_up(99)
    assert not device.steering.port_is_down("border", 99)


async def test_a_prefix_moves_to_another_sensor_group(device):
    await device.until_sensors(FLOW, PIECE.group)
    step = Step([MOVED], [PIECE])
    assert await device.steering.move_prefixes(step, COVERAGE.default_group, undo=False) is None
    await device.until_sensors(FLOW, MOVED.group)


async def test_a_move_that_the_device_missed_is_made_when_it_is_back(device):
    await device.disconnect()
    assert not device.steering.steerable
    assert not device.steering.ready
    assert device.steering.path_rates() is None
    with pytest.raises(DeviceLost):
        await device.steering.move_prefixes(Step([MOVED], [PIECE]), "a", undo=False)
    await device.connect()
    await device.until_sensors(FLOW, MOVED.group)


async def test_a_refused_move_deletes_nothing(device):
    device.limit_to_present_size()
    halves = [Piece(half, PIECE.group) for half in PIECE.prefix.subnets()]
    assert await device.steering.move_prefixes(Step(halves, [PIECE]), "a", undo=False)
    assert await device.steering.move_prefixes(Step([PIECE], halves), "a", undo=True) is None
    await device.next_reading()
    await device.until_sensors(FLOW, PIECE.group)
