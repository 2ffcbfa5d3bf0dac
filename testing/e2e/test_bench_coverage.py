"""`spillway bench coverage` runs each real tool under its shipped policy. No test judges speed."""

import pytest

from spillway_lab.bench.coverage.tools import TOOLS
from support.commands import report_of

pytestmark = [pytest.mark.lab, pytest.mark.zeek, pytest.mark.slow]


@pytest.mark.needs("xrootd")
@pytest.mark.needs("rclone")
@pytest.mark.needs("dropbear")
@pytest.mark.parametrize("tool", TOOLS)
def test_a_tool_is_bypassed_and_its_twin_and_small_flows_are_not(tool):
    result = report_of("bench", "coverage", "--size", "150", "--tool", tool)
    own = result["tools"][tool]
    assert 0 < result["worst_share"] == own["share"] <= 1
    assert own["shunts"] > 0
    assert (own["forbidden_shunts"], result["forbidden_bypassed_bytes"]) == (0, 0)
    assert result["small_flows_seen"] == result["small_flows"] > 0
