"""`spillway bench faults`: a short run of every kind, and proof that its judge can say no."""

import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from spillway.api.messages import Action
from spillway_lab.bench.faults import campaign, kinds
from spillway_lab.bench.faults.command import faults
from spillway_lab.bench.faults.ledger import number_of
from spillway_lab.bench.faults.reading import ofctl, read_table
from spillway_lab.cli import inside

pytestmark = pytest.mark.lab

COUNTERS = "lost_blocks", "overdue_bypasses", "table_mismatches"


@pytest.mark.zeek
def test_every_kind_of_fault_leaves_the_table_right():
    every = [f"--kind={name}" for name in kinds.KINDS]
    command = [sys.executable, "-m", "spillway", "bench", "faults", "--quick", "--json", *every]
    done = subprocess.run(command, capture_output=True, text=True, timeout=580, check=False)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert [result[counter] for counter in COUNTERS] == [0, 0, 0]
    assert result["left_out"] == {}
    assert {name: each["faults"] for name, each in result["kinds"].items()} == dict.fromkeys(
        kinds.KINDS, 1
    )
    assert f"{result['faults']}/{len(kinds.KINDS)} " in done.stderr
    assert min(result["confirmed"].values()) > 0
    assert {"store", "table_full", "switch_error"} <= result["refusals"].keys()
    assert result["zeek_shunts"] > 0
    assert result["short_transfers"]["completed"] > 0
    for fate in (result["long_transfer"], result["short_transfers"]):
        assert fate["corrupt"] == 0


def test_each_counter_sees_harm_that_is_not_mended_and_zeek_is_not_needed(monkeypatch):
    harmed = {}

    def sabotage(turn):
        referee, churn, lab = turn.referee, turn.referee.churn, turn.referee.stage.lab
        block, (bypass, ended, *_) = churn.lasting(Action.BLOCK)[0], churn.lasting(Action.BYPASS)
        churn.spared = {block.id, bypass.id, ended.id}
        entry = next(e for e in read_table().entries if number_of(e) == ended.number)
        # The controller drops two shunts that it confirmed to their client.
        for account in (block, bypass):
            lab.api(lambda api, account=account: api.revoke(account.id, client="churn"))
        # A third is over by the ledger, and under a foreign cookie nothing takes it away.
        churn.accounts[ended.number] = ended.ended(read_table().ended, confirmed=True)
        ofctl("add-flow", entry._replace(cookie="0x77", priority=4999))
        harmed.update(zip(COUNTERS, (block.id, ended.id, bypass.id), strict=True))
        referee.wait("the watch", lambda: ("overdue_bypasses", ended.id) in referee.findings)
        referee.patience = 1

    monkeypatch.setitem(kinds.KINDS, "deleted", kinds.Kind(sabotage, 1))
    monkeypatch.setattr(campaign, "lacking", lambda: {"Zeek"})
    monkeypatch.setitem(inside.commands, "faults", faults)
    arguments = "faults --quick --json --kind deleted --kind zeek"
    done = CliRunner().invoke(inside, arguments, catch_exceptions=False)
    assert done.exit_code == 1
    result = json.loads(done.stdout)
    assert min(result[counter] for counter in COUNTERS) > 0
    assert harmed.items() <= {(each["harm"], each["subject"]) for each in result["findings"]}
    assert (result["faults"], result["left_out"]) == (1, {"zeek": "needs Zeek"})
    assert "There is no Zeek, so these are left out: zeek, Zeek's own shunts." in done.stderr
