"""`spillway bench balance`."""

import json

import pytest
from click.testing import CliRunner

from spillway_lab.bench import balance
from spillway_lab.bench.cli import bench


@pytest.mark.parametrize(("placement", "most_moved"), [("uniform", 0.2), ("clustered", 0.35)])
def test_the_balancer_meets_its_targets(placement, most_moved):
    result = balance.summarise(placement, range(1, 12))
    assert result.worst_imbalance <= 1.03 < result.fixed_median_imbalance
    assert result.median_rounds <= 6
    assert result.median_moved <= most_moved


def test_the_report_has_every_scenario_and_rounds_that_did_work():
    result = CliRunner().invoke(bench, "balance --quick --seeds 2 --json", catch_exceptions=False)
    report = json.loads(result.output)
    assert report.keys() == {*balance.SCENARIOS, "round"}
    assert report["uniform"].keys() > {"worst_imbalance", "median_rounds", "median_moved"}
    assert report["noisy"]["worst_moved"] == 0 < report["drifting"]["worst_moved"]
    assert report["round"]["changing_rounds"] > 0


@pytest.mark.parametrize("seeds", ["5-1", "-3", "a-b", "1-5000", ""])
def test_bad_seeds_are_refused(seeds):
    result = CliRunner().invoke(bench, ["balance", "--seeds", seeds])
    assert (result.exit_code, "such as 1-11" in result.output) == (2, True)
