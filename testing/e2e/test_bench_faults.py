"""`spillway bench faults`: a short run of every kind, and proof that its checks can fail."""

import json
import subprocess
import sys
from functools import partial

import pytest
from click.testing import CliRunner

from spillway_lab.bench.faults import campaign, kinds
from spillway_lab.bench.faults.campaign import faults
from spillway_lab.bench.faults.checks import Harm
from spillway_lab.bench.faults.expectations import LOCAL
from spillway_lab.bench.faults.table import ofctl
from spillway_lab.cli import inside
from support.commands import report_of

pytestmark = [pytest.mark.lab, pytest.mark.slow]


def test_no_kind_of_fault_does_harm_while_others_overlap_it():
    names = {name for name, kind in kinds.KINDS.items() if not kind.routed}
    every = [f"--kind={name}" for name in sorted(names)]
    command = [sys.executable, "-m", "spillway", "bench", "faults", "--quick", "--json", *every]
    done = subprocess.run(command, capture_output=True, text=True, timeout=580, check=False)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert [result[harm] for harm in Harm] == [0] * 5
    assert result["kinds"].keys() | result["left_out"].keys() == names
    assert {need.split()[-1] for need in result["left_out"].values()} == campaign.lacking()
    assert result["overlapping_faults"] == result["faults"]
    assert result["most_entries"] > 2000
    assert min(result["confirmed"].values()) > 0
    assert min(result["packets"].values()) > 0
    assert result["confirmations"]["checked"] > 1000
    assert {"store", "table_full", "unconfirmed"} <= result["refusals"].keys()
    assert result["bypasses_that_gave_way"] > 0
    assert (result["zeek_shunts"] > 0) == ("Zeek" not in campaign.lacking())
    assert result["short_transfers"]["completed"] > 0
    for stats in (result["long_transfer"], result["short_transfers"]):
        assert stats["corrupt"] == 0


def test_no_fault_does_harm_on_a_routed_border_with_two_switches():
    result = report_of("bench", "faults", "--quick", "--topology=two-switches")
    assert [result[harm] for harm in Harm] == [0] * 5
    assert {name for name, kind in kinds.KINDS.items() if kind.routed} < result["kinds"].keys()
    assert min(result["packets"].values()) > 0
    assert result["confirmations"]["checked"] > 200
    assert result["long_transfer"]["corrupt"] == result["short_transfers"]["corrupt"] == 0


def test_the_controller_that_runs_is_that_of_the_checkout_named(tmp_path):
    def error():
        command = ["spillway", "bench", "faults", "--quick", "--controller", tmp_path]
        return subprocess.run(command, capture_output=True, text=True, timeout=120).stderr

    assert "is no checkout of Spillway" in error()
    (package := tmp_path / "controller/spillway").mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "__main__.py").write_text("raise SystemExit('this is the other one')")
    assert "this is the other one" in error()


def test_each_verdict_sees_harm_that_is_done_on_purpose_and_zeek_is_not_needed(monkeypatch):
    harmed = []

    def sabotage(context):
        observer, churn, lab = context.observer, context.observer.churn, context.observer.env.lab
        passing = [
            a
            for a in churn.lasting(observer.bypasses)
            if f"block-{a.host}" not in churn.expectations
        ]
        opened, revoked, held, expiring, dropped, *_ = (a for a in passing if a.proto == "tcp")
        unblocked = churn.expectations[observer.blocklist[0]]

        def expect(harm, key, *details):
            def found(detail):
                return any(
                    f.harm is harm and detail in f.detail and f"{key}:" in f"{f.subject}:{f.detail}"
                    for f in observer.findings.copy().values()
                )

            for detail in details:
                observer.wait(f"{harm} of {key}: {detail}", lambda detail=detail: found(detail))

        # Another program keeps four bypasses open, whatever the controller does.
        for expected in (opened, revoked, held, expiring):
            match = f"tcp,in_port=3,nw_src={expected.remote},nw_dst={LOCAL}"
            ofctl("add-flow", f"cookie=0x77,priority=4999,{match},actions=output:1")
        expect(Harm.FORBIDDEN_PACKET, opened.id, "a SYN")
        observer.perform(partial(churn.renew, expiring.id, 1))
        observer.perform(partial(churn.revoke, revoked.id))
        observer.perform(partial(churn.hold, held.remote, [held.id]))
        for expected in (revoked, held):
            expect(Harm.FALSE_CONFIRMATION, expected.id, "")
            expect(Harm.FORBIDDEN_PACKET, expected.id, "confirmed end")
        # A shunt has one finding for each harm, from whichever comes first: a reading or a packet.
        expect(Harm.OVERDUE_BYPASS, expiring.id, "")
        expect(Harm.FORBIDDEN_PACKET, expiring.id, "deadline")
        # It also takes the packets of a bypass that the controller then confirms.
        match = f"tcp,in_port=3,nw_src={dropped.remote},nw_dst={LOCAL}"
        ofctl("add-flow", f"cookie=0x77,priority=4999,{match},actions=drop")
        observer.perform(partial(churn.renew, dropped.id, 3000))
        expect(Harm.FALSE_CONFIRMATION, dropped.id, "its renewal is not in the table")
        ofctl("del-flows", "cookie=0x77/-1")
        # The controller drops two shunts that it confirmed to their client.
        for expected in (unblocked, dropped):
            lab.api(lambda api, expected=expected: api.revoke(expected.id, client="churn"))
        expect(Harm.LOST_BLOCK, unblocked.id, "")
        expect(Harm.FORBIDDEN_PACKET, unblocked.id, "from a blocked host")
        observer.settle_timeout = 1
        harmed.append(dropped.id)
        yield

    monkeypatch.setitem(kinds.KINDS, "deleted", kinds.Kind(sabotage, 1, "switch"))
    monkeypatch.setattr(campaign, "lacking", lambda: {"Zeek"})
    monkeypatch.setitem(inside.commands, "faults", faults)
    arguments = "faults --quick --json --kind deleted --kind zeek"
    done = CliRunner().invoke(inside, arguments, catch_exceptions=False)
    assert (done.exit_code, bool(done.stdout)) == (1, True), done.stderr
    result = json.loads(done.stdout)
    assert min(result[harm] for harm in Harm) > 0
    assert harmed[0] in {f["subject"] for f in result["findings"] if f["harm"] == Harm.MISMATCH}
    assert (result["faults"], result["left_out"]) == (1, {"zeek": "needs Zeek"})
    assert "There is no Zeek, so these are left out: zeek, Zeek's own shunts." in done.stderr
