"""What `spillway bench transfer` chooses to run, and its arithmetic."""

from itertools import product

import pytest
from click.testing import CliRunner

from spillway_lab.bench import transfer
from spillway_lab.bench.common import Spread
from spillway_lab.bench.transfer_trial import PATHS, Case, Curve, Trial
from spillway_lab.requirements import LabError

EVERYTHING = transfer.every_combination((), (), (), (), ())


def test_the_sweep_meets_every_value_and_all_of_the_targets_cases_within_12_minutes():
    assert len(EVERYTHING) == 5 * 2 * 3 * 3
    assert [set(values) for values in zip(*transfer.SWEEP, strict=True)] == [
        set(values) for values in zip(*EVERYTHING, strict=True)
    ]
    assert {path for paths in transfer.SWEEP.values() for path in paths} == set(PATHS)
    compared = {
        case[:3] for case, paths in transfer.SWEEP.items() if {"direct", "reactive"} <= {*paths}
    }
    assert compared >= set(product((7, 100), ("gridftp", "iperf3"), (1, 2, 4)))
    assert transfer.Plan(transfer.SWEEP, 3, 300).estimate_seconds() < 12 * 60


def test_a_chosen_path_brings_its_baseline():
    assert transfer.every_combination([400], ["iperf3"], [4], ["reno"], ["late"]) == {
        Case(400, "iperf3", 4, "reno"): ["direct", "late"]
    }


def test_rates_do_not_depend_on_when_the_samples_fell():
    curve = Curve([0, 0.5, 1.5, 2.5], [0, 500_000, 1_500_000, 4_500_000])
    assert curve.rates(1, 2) == [8, 16]
    assert curve.mbps(0, 2) == 12


def result(rtt_ms, **rates):
    curve = Curve([0, 4], [0, 1])
    trials = {path: [Trial(r, 0, 0, curve) for r in each] for path, each in rates.items()}
    return transfer.Result(Case(rtt_ms, "gridftp", 1, "bbr"), 4, trials)


def test_the_headline_is_the_worst_case_at_the_targets_round_trips():
    near, far = (
        result(7, direct=[100], reactive=[1, 99, 99]),
        result(100, direct=[50], reactive=[45]),
    )
    other = result(400, direct=[100], reactive=[20])
    assert transfer.worst_ratio([near, far, other]) == 0.9
    assert transfer.worst_ratio([other]) == 0.2
    assert transfer.worst_ratio([result(7, direct=[100], late=[90])]) is None


@pytest.mark.parametrize("paths", [PATHS, ["direct"], ["direct", "late"], ["direct", "reactive"]])
def test_any_choice_of_paths_makes_a_table(paths, capsys):
    transfer._show(transfer.Plan({}, 3, 300), [result(7, **{path: [10, 20, 90] for path in paths})])
    rows = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| 7 ms")]
    assert "".join(rows).count(f"{Spread(20, 10, 90):.0f}") >= len(paths)


def test_without_zeek_it_says_what_can_be_measured(monkeypatch):
    def absent():
        raise LabError("Zeek is not on PATH")

    monkeypatch.setattr(transfer, "find_zeek", absent)
    done = CliRunner().invoke(transfer.transfer, [])
    assert (done.exit_code, "--path firewall" in done.output) == (1, True)
