"""Day-to-day changes to a zeekctl cluster, while transfers run."""

import os
import signal
import time
from contextlib import ExitStack, contextmanager

import pytest

from spillway.api.holds import HoldRequest
from spillway_lab.lab import ALLOWED, Settings, running
from spillway_lab.network import DTN, REMOTE
from spillway_lab.processes import wait_for
from support.daemons import controller_stopped, reload
from support.live_policy import NODE, LivePolicy
from support.log_files import run_on
from support.transfers import entries_of, slow_download, wait_for_row
from support.zeekctl import CLUSTER, CONTROL, DATA, installed_site

pytestmark = [pytest.mark.lab, pytest.mark.zeek, pytest.mark.slow]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with installed_site(tmp_path_factory.mktemp("site")) as site:
        yield site


@pytest.fixture
def running_lab():
    with running(Settings(zeek=False)) as lab:
        yield lab


@pytest.fixture
def policy(tmp_path):
    return LivePolicy(tmp_path)


def bypassed(download):
    return wait_for("the bypass", lambda: len(found := entries_of(download)) == 4 and found)


@contextmanager
def untouched(download):
    """Check that the download's entries stay in the switch, and are not even written again."""
    before, start = bypassed(download), time.monotonic()
    yield
    passed = time.monotonic() - start
    after = entries_of(download)
    assert after.keys() == before.keys()
    assert all(after[cookie] >= before[cookie] + passed - 0.01 for cookie in before)


def revoked(site, download, code):
    row = wait_for_row(site.log, "revoked", resp_p=download.port, code=code)
    wait_for("the entries to go", lambda: not entries_of(download))
    return row


def test_a_list_an_option_and_an_indicator_each_end_the_right_bypass(site, lab, policy):
    with (
        site.deployed(CLUSTER, local=policy.script()),
        slow_download(ALLOWED / "4") as listed,
        slow_download(ALLOWED / "6", ipv6=True) as optioned,
    ):
        bypassed(listed)
        with untouched(optioned):
            policy.set_list("203.0.113.0/24")
            revoked(site, listed, "remote_nets")
            policy.set_list(REMOTE.ipv4)
        with untouched(listed):
            policy.set_list("198.51.100.300")
            [notice] = wait_for("the notice", lambda: site.log("notice"))
            assert "198.51.100.300" in notice["msg"]
            policy.set_options(partners="[2001:db8:9::]/48")
            revoked(site, optioned, "remote_nets")
            policy.set_options(partners=f"[{REMOTE.ipv6}]/128")
        with untouched(optioned):
            policy.set_intel(REMOTE.ipv4)
            assert f"{REMOTE.ipv4} (the-feed)" in revoked(site, listed, "intel")["reason"]
            with slow_download(ALLOWED / "new", 2_000_000) as new:
                wait_for_row(site.log, "declined", resp_p=new.port, code="intel")
        assert listed.finish()
        assert optioned.finish()
        assert [r["message"] for r in site.log("reporter") if r["level"] == "Reporter::ERROR"] == []


def test_a_deploy_and_a_workers_crash_keep_what_the_policy_still_approves(site, lab, policy):
    by_path = f'["by-path"] = Spillway::Policy($local_nets={NODE}, $remote_nets=partners, '
    by_path += f'$paths=set("{ALLOWED}"))'
    only_listed = (
        f'["renamed"] = Spillway::Policy($local_nets={NODE}, $remote_nets=listed), {by_path}'
    )
    with (
        site.deployed(CLUSTER, local=policy.script()),
        slow_download(ALLOWED / "4", 40_000_000) as kept,
        slow_download(ALLOWED / "6", ipv6=True) as dropped,
    ):
        bypassed(dropped)
        with untouched(kept):
            site.configure(CLUSTER, local=policy.script(only_listed))
            site.deploy()
            revoked(site, dropped, "paths_unknown")
            assert wait_for_row(site.log, "kept", resp_p=kept.port)["policy"] == "renamed"
            assert dropped.finish()
            with (
                slow_download(ALLOWED / "4-later", 10_000_000) as by_host,
                slow_download(ALLOWED / "6-later", 10_000_000, ipv6=True) as watched,
            ):
                bypassed(watched)
                with untouched(by_host):
                    for worker in (DATA, CONTROL):
                        os.kill(site.pid(worker), signal.SIGKILL)
                    wait_for("the path's bypass to end", lambda: not entries_of(watched))
                    wait_for_row(site.log, "ended", resp_p=watched.port)
                assert watched.finish()
        policy.set_list("203.0.113.0/24")
        revoked(site, kept, "remote_nets")
        assert kept.finish()


def test_a_running_transfer_is_asked_for_again(site, lab, policy):
    def limit(**keys):
        reload(lab, lambda config: config["clients"]["zeek"].update(keys))

    with site.deployed(CLUSTER, local=policy.script()):
        limit(table_share=0.003)
        with slow_download(ALLOWED / "first") as first:
            bypassed(first)
            with slow_download(ALLOWED / "second") as second:
                wait_for_row(site.log, "refused", resp_p=second.port, code="table_full")
                assert first.finish()
                bypassed(second)
        limit(table_share=0.5, rate=0.2, burst=1)
        with slow_download(ALLOWED / "first") as first, slow_download(ALLOWED / "next") as second:
            wait_for_row(site.log, "refused", resp_p=second.port, code="rate_limited")
            bypassed(second)
        limit(rate=200.0, burst=1000)
        with slow_download(ALLOWED / "held") as held:
            bypassed(held)
            lab.api(lambda api: api.hold("h", HoldRequest(target="listed", duration=2)))
            wait_for_row(site.log, "ended", resp_p=held.port, code="held")
            bypassed(held)
        with ExitStack() as stack:
            with controller_stopped(lab):
                waiting = stack.enter_context(slow_download(ALLOWED / "waiting"))
                wait_for_row(site.log, "requested", resp_p=waiting.port)
            bypassed(waiting)


CONDITIONS = {
    "users": '$users=set("alice")',
    "direction": "$direction=Spillway::INBOUND",
    "windows": f'$windows=set("{time.strftime("%a", time.localtime(time.time() + 3 * 86400))}")',
    "expires": '$expires="2020-01-01"',
    "remote_ports": '$remote_ports=set("443")',
    "inspect": "$action=Spillway::INSPECT",
    "disabled": "$mirror=F",
    "fine": "$mirror=F",
}


def test_why_gives_the_cause_of_each_no_and_the_report_sums_them_up(site, lab, policy):
    policies = ", ".join(
        f'["{name}"] = Spillway::Policy($local_nets={NODE}, $remote_nets=listed, '
        f'$paths=set("{ALLOWED / name}"), {condition})'
        for name, condition in CONDITIONS.items()
    )
    policy.set_options(Spillway__disabled_policies="disabled")
    causes = {}

    def command(*arguments):
        return run_on(None, *arguments, "--json", SPILLWAY_TOKEN=lab.token)

    def why(*arguments):
        span = [] if "--what-if" in arguments else ["--since", started]

        def answered():
            found = command("why", *arguments, *span)["answers"]
            return found and found[0]["code"] not in ("", "no_answer") and found[0]

        answer = wait_for(f"the cause for {arguments}", answered)
        causes[answer["code"]] = answer
        assert answer["advice"]
        return answer["code"]

    def why_not(name):
        with slow_download(ALLOWED / name, 3_000_000):
            return why(ALLOWED / name)

    with site.deployed(CLUSTER, local=policy.script(policies)):
        started = time.strftime("%Y-%m-%d %H:%M:%S")
        for name in list(CONDITIONS)[:-1]:
            assert (why_not(f"{name}/file"), causes[name]["policy"]) == (name, name)
        assert why_not("elsewhere/file") == "paths"

        with slow_download(ALLOWED / "fine/stranger", 100_000, ipv6=True) as download:
            assert download.finish()
        assert why(DTN.ipv6, REMOTE.ipv6) == "remote_nets"

        lab.api(lambda api: api.hold("h", HoldRequest(target="fine", duration=600, reason="drill")))
        assert why_not("fine/held") == "held"
        assert "by admin" in causes["held"]["reason"]
        assert why("--what-if", DTN.ipv4, REMOTE.ipv4, ALLOWED / "fine/later") == "held"
        lab.api(lambda api: api.release_hold("h"))

        with slow_download(ALLOWED / "fine/revoked") as download:
            row = wait_for_row(site.log, "installed", resp_p=download.port)
            lab.api(lambda api: api.revoke(row["shunt_id"], client="zeek", reason="not today"))
            assert (why(row["uid"]), causes["revoked"]["by"]) == ("revoked", "admin")
            assert download.finish()
        assert why("--what-if", DTN.ipv4, REMOTE.ipv4, ALLOWED / "fine/later") == "held"
        for hold in lab.api(lambda api: api.holds()).revokes:
            lab.api(lambda api, hold=hold: api.release_hold(hold.id))

        with slow_download(ALLOWED / "fine/whole") as download:
            bypassed(download)
            assert download.finish()
        wait_for_row(site.log, "ended", resp_p=download.port)
        [whole] = command("why", "whole")["answers"]
        assert (whole["outcome"], whole["policy"]) == ("bypassed", "fine")
        assert whole["bytes"] > 15_000_000

        reload(lab, lambda config: config["clients"]["zeek"].update(table_share=0.0005))
        assert why_not("fine/full") == "table_full"
        # In this order, Zeek cannot get the refused shunt between the two reloads.
        reload(lab, lambda config: config["domains"]["campus"].update(observe_only=True))
        reload(lab, lambda config: config["clients"]["zeek"].update(table_share=0.5))
        assert why_not("fine/observed") == "observed"

        with slow_download(ALLOWED / "fine/intel") as download:
            # An indicator that came while the request was under way would log a revoked row.
            wait_for_row(site.log, "observed", resp_p=download.port)
            policy.set_intel(REMOTE.ipv4)
            wait_for_row(site.log, "declined", resp_p=download.port, code="intel")
            assert why(ALLOWED / "fine/intel") == "intel"
        assert len(causes) == 14

    def whole_report():
        # zeekctl archives the logs in the background, one after another, once Zeek has stopped.
        found = command("report", "--since", started)
        sized = found["largest_misses"] and found["largest_misses"][0]["bytes"]
        has_status = not any("spillway_status.log" in note for note in found["notes"])
        return found if found["never_matched"] and sized and has_status else None

    report = wait_for("the archived logs", whole_report)
    # The logs also have the other tests' shunts, some of them with no end.
    assert [each["name"] for each in report["by_peer"] if each["bytes"]] == [REMOTE.ipv4]
    assert report["by_policy"][0]["bytes"] == report["bytes"] > 15_000_000
    assert [(each["by"], each["code"]) for each in report["revokes"]] == [("admin", "revoked")]
    assert ("admin", "held") in [(each["by"], each["event"]) for each in report["holds"]]
    never = {each["policy"] for each in report["never_matched"]}
    assert never == CONDITIONS.keys() - {"inspect", "fine"}
    assert report["largest_misses"][0]["bytes"] > 0
    assert not any(gap["missing_rows"] for gap in report["gaps"])
