"""Runs each contract test against every back end. To add one, add its device to `DEVICES`."""

import pytest

from contract.openflow_device import openflow_device
from contract.xdp_device import xdp_device

DEVICES = {
    "openflow-1.3": lambda folder: openflow_device(folder, "OpenFlow13"),
    "openflow-1.0": lambda folder: openflow_device(folder, "OpenFlow10"),
    "xdp": xdp_device,
}


@pytest.fixture(params=DEVICES)
def kind(request):
    return request.param


@pytest.fixture
async def device(kind, tmp_path, no_samples):
    async with DEVICES[kind](tmp_path) as made:
        yield made
