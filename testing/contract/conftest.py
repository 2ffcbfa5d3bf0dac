"""Runs each contract test against every back end. To add one, add its device to `DEVICES`."""

import pytest

from contract.openflow_device import openflow_device

DEVICES = {
    "openflow-1.3": lambda folder: openflow_device(folder, "OpenFlow13"),
    "openflow-1.0": lambda folder: openflow_device(folder, "OpenFlow10"),
}


@pytest.fixture(params=DEVICES)
async def device(request, tmp_path, no_samples):
    async with DEVICES[request.param](tmp_path) as made:
        yield made
