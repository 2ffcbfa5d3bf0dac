"""`spillway why` on the logs of a real Zeek, and on a site's policy that Zeek runs."""

import os
import subprocess

import pytest

from spillway_lab.requirements import find_zeek
from support.log_files import NODE, PEER, run_on
from support.sites import REPOSITORY

pytestmark = pytest.mark.zeek

SUITE = REPOSITORY / "zeek-pkg/examples/site-tests"
FILE = "/data/project-x/run1.bam"


@pytest.fixture(autouse=True)
def zeekpath(monkeypatch):
    stock = subprocess.check_output([find_zeek().with_name("zeek-config"), "--zeekpath"], text=True)
    monkeypatch.setenv("ZEEKPATH", f"{REPOSITORY}/testing/btest/lib:{stock.strip()}")
    monkeypatch.setenv("PATH", f"{find_zeek().parent}:{os.environ['PATH']}")


def test_every_form_that_zeek_writes_gives_the_same_report(tmp_path):
    # Zeek 8.1 and later cut a logged list at 100 entries, unless the stream says otherwise.
    names = [f'"p{n}, é"' for n in range(150)]
    policy = "Spillway::Policy($local_nets=set(10.0.0.0/8), $remote_nets=set(172.16.0.0/12))"
    (tmp_path / "many.zeek").write_text(
        f"redef Spillway::policies += {{ {', '.join(f'[{n}] = {policy}' for n in names)} }};"
    )
    trace = REPOSITORY / "testing/traces/ack-before-command.pcap"
    seeds = REPOSITORY / "testing/btest/lib/random.seed"
    json = "LogAscii::use_json=T"
    forms = [
        [],
        ["LogAscii::gzip_level=1"],
        [json],
        [json, "LogAscii::json_timestamps=JSON::TS_ISO8601"],
    ]
    reports = []
    for number, settings in enumerate(forms):
        (folder := tmp_path / str(number)).mkdir()
        command = [find_zeek(), "-G", seeds, "-Cr", trace, "project-x", "../many.zeek", *settings]
        subprocess.run(command, cwd=folder, check=True)
        found = run_on(folder, "report", "--json")
        assert not any(gap["missing_rows"] for gap in found["gaps"])
        [miss] = found["largest_misses"]
        assert (miss["code"], miss["bytes"] > 0) == ("control_channel", True)
        reports.append((miss | {"at": round(miss["at"], 3)}, found["never_matched"]))
    assert {"policy": "p149, é", "near_misses": 0} in reports[0][1]
    assert len(reports[0][1]) == 151
    assert reports == [reports[0]] * len(forms)


def what_if(folder, *arguments, policy=SUITE / "policies.zeek", status=0):
    json = ["--json"] * (status == 0)
    return run_on(folder, "why", "--what-if", "--policy", policy, *json, *arguments, status=status)


@pytest.mark.parametrize(
    ("arguments", "outcome", "policy", "code"),
    [
        (["--user", "alice", FILE, "--at", "Friday at 03:00"], "bypassed", "project-x", ""),
        (["--user", "alice", FILE, "--at", "fri 09:00"], "not_bypassed", "project-x", "windows"),
        (["--user", "guest", FILE, "--at", "fri 03:00"], "not_bypassed", "guests", "inspect"),
        (
            ["--user", 'é"\\', '/a"; exit(0); "', "--at", "fri 03:00"],
            "not_bypassed",
            "project-x",
            "paths",
        ),
        (
            [PEER, NODE, "--user", "a", FILE, "--at", "fri 03:00"],
            "not_bypassed",
            "project-x",
            "direction",
        ),
        ([PEER, "--user", "a", FILE], "not_bypassed", "project-x", "direction"),
        (["2001:db8:2::1", "2001:db8:1::1"], "not_bypassed", "project-x", "local_nets"),
    ],
    ids=range(7),
)
def test_what_if_runs_the_sites_policy(tmp_path, arguments, outcome, policy, code):
    [answer] = what_if(tmp_path, *arguments)["answers"]
    assert (answer["outcome"], answer["policy"], answer["code"]) == (outcome, policy, code)
    if outcome == "bypassed":
        assert answer["shunted_until"] - answer["at"] == 5 * 3600


def test_what_if_runs_the_sites_hook_and_names_a_trigger_that_would_do(tmp_path):
    (site := tmp_path / "site.zeek").write_text(
        """@load spillway
        redef Spillway::policies += { ["x"] = Spillway::Policy($local_nets=set(192.0.2.0/24),
            $remote_nets=set(0.0.0.0/0), $triggers=set(Spillway::XROOTD)) };
        hook Spillway::approve(t: Spillway::Transfer, policy: string) { if ( t$size < 10 ) break; }
        """
    )
    assert "--trigger xrootd" in what_if(tmp_path, NODE, PEER, policy=site)["notes"][0]
    small = what_if(tmp_path, NODE, PEER, "--trigger", "xrootd", "--size", "5", policy=site)
    assert small["answers"][0]["code"] == "hook"


def test_what_if_names_every_unmet_condition_and_passes_on_zeeks_warnings(tmp_path):
    lines = ["Spillway::disabled_policies guests, project-x", "Site::local_nets 1.2.3.4", ""]
    (tmp_path / "options").write_text("\n".join(lines))
    (site := tmp_path / "site.zeek").write_text(
        f'@load {SUITE}/policies.zeek\nredef Config::config_files += {{ "{tmp_path}/options" }};'
    )
    found = what_if(tmp_path, NODE, PEER, "/other", "--at", "fri 03:00", policy=site)
    assert (found["answers"][0]["code"], found["answers"][0]["also_unmet"]) == (
        "paths",
        ["disabled"],
    )
    assert [note for note in found["notes"] if note.startswith("Zeek warned") and "1.2.3.4" in note]


def test_a_dry_run_is_not_taken_for_an_outage(tmp_path):
    trace = REPOSITORY / "testing/traces/gftp-modee-p4-get.pcap"
    subprocess.run([find_zeek(), "-Cr", trace, "any-transfer"], cwd=tmp_path, check=True)
    found = run_on(tmp_path, "report", "--json")
    assert (found["transfers"]["approved_only"], found["largest_misses"]) == (1, [])


@pytest.mark.parametrize(
    ("script", "message"),
    [("", "load no Spillway package"), ("@load spillway\nredef nonsense = 1;", "nonsense")],
)
def test_a_policy_that_cannot_run_is_an_error(tmp_path, script, message):
    (site := tmp_path / "site.zeek").write_text(script)
    assert message in what_if(tmp_path, FILE, policy=site, status=1)


@pytest.mark.parametrize(
    ("example", "options", "code"),
    [
        ("scitags", "--experiment 2", ""),
        ("scitags", "--experiment 3", "experiments"),
        ("s3", "--trigger threshold --to-port 443", ""),
        ("s3", "--trigger threshold --to-port 443 --size 1000", "unrecognised"),
    ],
)
def test_what_if_knows_tags_and_the_threshold(tmp_path, example, options, code):
    policy = REPOSITORY / f"zeek-pkg/examples/{example}.zeek"
    [answer] = what_if(tmp_path, NODE, PEER, *options.split(), policy=policy)["answers"]
    assert (answer["bypassed"], answer["code"]) == (not code, code)
