"""`spillway estimate` on logs that Zeek wrote, and with policies that Zeek runs."""

import json
import os
import re
import subprocess

import pytest

from spillway.estimate import site
from spillway.estimate.transfers import Thresholds
from spillway_lab.requirements import find_zeek
from support.conn_logs import GB, MB, NODE, PEER, estimate, outcomes, row, run, write
from support.sites import REPOSITORY

pytestmark = pytest.mark.zeek

TRACE = REPOSITORY / "testing/traces/xrootd-get.pcap"
SMALL = ("--threshold", "10kB", "--local", "192.0.2.0/24")
HOSTS = f"$local_nets=set({NODE}/32), $remote_nets=set(198.51.100.0/24)"
BY_VOLUME = "$triggers=set(Spillway::THRESHOLD)"


@pytest.fixture(autouse=True)
def zeekpath(monkeypatch):
    stock = subprocess.check_output([find_zeek().with_name("zeek-config"), "--zeekpath"], text=True)
    monkeypatch.setenv("ZEEKPATH", f"{REPOSITORY}/testing/btest/lib:{stock.strip()}")
    monkeypatch.setenv("PATH", f"{find_zeek().parent}:{os.environ['PATH']}")
    monkeypatch.setenv("TZ", "UTC")


def zeek(folder, *arguments):
    folder.mkdir(exist_ok=True)
    done = subprocess.run(["zeek", *arguments], cwd=folder, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return folder


def judged(folder, rows, policies, more=""):
    """Return the estimate's `policy` for these policies, and check that it misses no byte."""
    entries = "".join(f'["{name}"] = Spillway::Policy({p}),\n' for name, p in policies.items())
    script = folder / "site.zeek"
    script.write_text(f"@load spillway\nredef Spillway::policies += {{\n{entries}}};\n{more}")
    found = estimate(write(folder / "conn.log", rows), "--policy", script)
    assert found["notes"] == []
    assert sum(outcomes(found["policy"]["as_written"]).values()) == found["large"]["bytes"]
    return found["policy"]


def by_policy(gain):
    found = {}
    for each in gain["outcomes"]:
        found.setdefault(each["policy"], {})[each["code"]] = each["bytes"]
    return found


@pytest.mark.parametrize("trace", ["gftp-modee-p4-get", "gftp-ipv6-modee-get"])
def test_every_form_that_zeek_writes_gives_the_same_answer(tmp_path, trace):
    forms = {
        "tsv": "",
        "gzip": "redef LogAscii::gzip_level = 1;",
        "more": "@load protocols/conn/mac-logging\n@load protocols/conn/vlan-logging",
        "json": 'redef LogAscii::use_json = T; redef Log::default_scope_sep = "_";',
        "iso": "redef LogAscii::use_json = T; redef LogAscii::json_timestamps = JSON::TS_ISO8601;",
        "ms": "redef LogAscii::use_json = T; redef LogAscii::json_timestamps = JSON::TS_MILLIS;",
    }
    found = []
    for name, script in forms.items():
        (loaded := tmp_path / f"{name}.zeek").write_text(script + "\n")
        folder = zeek(tmp_path / name, "-Cr", TRACE.with_stem(trace), loaded)
        found.append(estimate(folder, *SMALL, "--local", "2001:db8:1::/48"))
    rows = [json.loads(line) for line in (tmp_path / "json/conn.log").read_text().splitlines()]
    assert found[0]["bytes"] == sum(each["orig_bytes"] + each["resp_bytes"] for each in rows)
    assert found[0]["possible"]["firewall"]["bytes"] > 0
    assert found == [found[0]] * len(forms)


@pytest.mark.parametrize(
    ("trace", "threshold"),
    [
        ("xrootd-get", 10_000),
        ("gftp-stream-get", 10_000),
        ("gsi-modee-get-dcau", 10_000),
        # No stream of this one passes the threshold by itself.
        ("gftp-modee-p4-get", 20_000),
    ],
)
def test_the_starting_policy_observes_until_it_is_turned_on(tmp_path, trace, threshold):
    capture = TRACE.with_stem(trace)
    logs = zeek(tmp_path / "plain", "-Cr", capture)
    policy = run(logs, "--threshold", threshold, "--local", NODE, "--starting-policy").stdout
    # A live site's file of options replaces disabled_policies, which must not turn it on.
    site_settings = f"""
        redef Spillway::threshold_bytes = {threshold};
        redef Spillway::Bridge::expected = F;
        redef LogAscii::use_json = T;
        global nothing: set[string];
        event zeek_init() {{ Config::set_value("Spillway::disabled_policies", nothing); }}
        """

    def steps(name, text):
        (script := tmp_path / f"{name}.zeek").write_text(text + site_settings)
        log = zeek(tmp_path / name, "-Cr", capture, script, "spillway/check") / "spillway.log"
        rows = [json.loads(line) for line in log.read_text().splitlines()]
        return {(each["status"], each.get("code"), each["resp_p"]) for each in rows}

    pasted = steps("pasted", policy)
    turned_on = steps("on", re.sub(r'\t"estimate-\d",\n', "", policy))
    taken = {port for status, _, port in turned_on if status == "requested"}
    assert {status for status, _, _ in pasted} == {"declined"}
    assert {port for _, code, port in pasted if code == "hook"} == taken != set()


def test_the_starting_policy_given_back_gains_what_was_estimated(tmp_path, monkeypatch):
    monkeypatch.setattr(site, "_CASES_PER_FILE", 50)
    rows = [
        *(row(n, 1, 0, MB) for n in range(100)),
        *(row(9, 50, GB, client=PEER, server=NODE, port=50000 + n) for n in range(8)),
        row(30, 20, GB, client="2001:db8:1::1", server="2001:db8:2::1", proto="udp"),
        row(2000, 5, 10 * MB),
        row(0, 5000, 20 * MB, port=22),
    ]
    log = write(tmp_path / "conn.log", rows)
    script = tmp_path / "start.zeek"
    script.write_text(run(log, "--starting-policy").stdout)
    found = estimate(log, "--policy", script)
    policy, possible, defaults = found["policy"], found["possible"], estimate(log)["settings"]
    assert found["settings"] == defaults
    assert defaults["threshold_bytes"] == Thresholds().threshold_bytes
    assert policy["switched_off"] == ["estimate-1", "estimate-2", "estimate-3"]
    assert policy["as_written"]["firewall"]["bytes"] == 0
    assert policy["switched_on"]["firewall"] == possible["firewall"]
    assert policy["switched_on"]["switch"]["peak_entries"] == possible["switch"]["peak_entries"]
    assert "With all of its policies turned on" in run(log, "--policy", script).stdout


def test_each_condition_is_judged_by_zeek(tmp_path):
    conditions = {
        "plain": BY_VOLUME,
        "whitelist": f"{BY_VOLUME}, $action=Spillway::WHITELIST",
        "mirror": f"{BY_VOLUME}, $mirror=T",
        "block": "$action=Spillway::BLOCK",
        "inbound": f"{BY_VOLUME}, $direction=Spillway::INBOUND",
        "port": f'{BY_VOLUME}, $remote_ports=set("22")',
        "window": f'{BY_VOLUME}, $windows=set("Thu 00:02-00:04")',
        "grace": f'{BY_VOLUME}, $windows=set("Thu 00:02-00:04"), $grace=30sec',
        "size": f"{BY_VOLUME}, $min_size=500000000",
        "too-small": f"{BY_VOLUME}, $min_size=5000000000",
        "handshake": '$triggers=set(Spillway::HANDSHAKE), $remote_ports=set("5000")',
        "vetoed": BY_VOLUME,
        "disabled": BY_VOLUME,
        "paths": '$paths=set("/data/")',
        "names": f'{BY_VOLUME}, $server_names=set("a.example.org")',
        "gridftp": '$note="by default"',
    }
    policies = {
        name: f"$local_nets=set({NODE}/32), $remote_nets=set(198.51.100.{n}/32), {fields}"
        for n, (name, fields) in enumerate(conditions.items())
    }
    hosts = [f"198.51.100.{n}" for n in range(len(conditions))]
    rows = [row(0, 500, GB, server=host, port=5000) for host in [*hosts, "203.0.113.1"]]
    rows.append(row(0, 500, 2 * GB, server=hosts[-1], port=5001, service="ssl,gridftp-data"))
    rows.append(row(0, 500, 3 * GB, server=hosts[-1], port=443, service="ssl"))
    more = """redef Spillway::disabled_policies += { "disabled" };
        hook Spillway::approve(t: Spillway::Transfer, policy: string)
            { if ( policy == "vetoed" ) break; }"""
    found = judged(tmp_path, rows, policies, more)
    early = {"before_threshold": 10 * MB}
    assert by_policy(found["as_written"]) == {
        "plain": {"bypass": 990 * MB, **early},
        "whitelist": {"whitelist": 990 * MB, **early},
        "mirror": {"mirrored_bypass": 990 * MB, **early},
        "block": {"block": GB},
        "inbound": {"direction": GB},
        "port": {"remote_ports": GB},
        "window": {"bypass": 240 * MB, "windows": 760 * MB},
        "grace": {"bypass": 300 * MB, "windows": 700 * MB},
        "size": {"bypass": 500 * MB, "min_size": 500 * MB},
        "too-small": {"min_size": GB},
        "handshake": {"bypass": GB},
        "vetoed": {"hook": GB},
        "disabled": {"disabled": GB},
        "paths": {"unknown": GB},
        "names": {"unknown": GB},
        "gridftp": {"unknown": GB, "bypass": 2 * GB, "triggers": 3 * GB},
        "": {"other_hosts": GB},
    }
    assert found["as_written"]["sensors"]["bytes"] == found["as_written"]["firewall"]["bytes"]
    assert by_policy(found["switched_on"])["disabled"] == {"bypass": 990 * MB, **early}
    assert found["unanswerable"] == {
        "gridftp": ["triggers"],
        "names": ["server_names"],
        "paths": ["triggers", "paths"],
    }


@pytest.mark.parametrize(
    ("scope", "expected", "shunts"),
    [
        ("$scope=Spillway::SERVICE", {"bypass": 2090 * MB, "before_threshold": 10 * MB}, 1),
        (
            BY_VOLUME,
            {"bypass": 1980 * MB, "unrecognised": 100 * MB, "before_threshold": 20 * MB},
            2,
        ),
    ],
)
def test_only_a_policy_for_services_takes_short_connections(tmp_path, scope, expected, shunts):
    rows = [*(row(n, 1, 0, MB) for n in range(100)), row(100, 10, GB), row(200, 10, GB)]
    gain = judged(tmp_path, rows, {"p": f"{HOSTS}, {scope}"})["as_written"]
    assert outcomes(gain) == expected
    assert (gain["switch"]["shunts"], gain["switch"]["peak_entries"]) == (shunts, 4)


def test_a_policy_that_may_withhold_leaves_the_answer_unknown(tmp_path):
    policies = {
        "all": f"$local_nets=set({NODE}/32), $remote_nets=set([::]/0), $scope=Spillway::SERVICE",
        "secret": f'{HOSTS}, $paths=set("/secret/"), $action=Spillway::INSPECT',
    }
    rows = [row(0, 10, GB), row(0, 10, GB, server="203.0.113.1")]
    found = judged(tmp_path, rows, policies, "redef Spillway::threshold_bytes = 100000000;")
    assert by_policy(found["as_written"]) == {
        "all": {"bypass": 900 * MB, "before_threshold": 100 * MB},
        "secret": {"unknown": GB},
    }


def test_the_ready_policies_can_be_judged(tmp_path):
    log = write(tmp_path / "conn.log", [row(0, 10, GB, service="ssl")])
    examples = sorted((REPOSITORY / "zeek-pkg/examples").glob("[ghx]*.zeek"))
    text = run(log, *(f"--policy={each}" for each in examples)).stdout
    assert re.search(r"bypassed +https-their-server +990.0 MB", text)
    assert "conn.log cannot answer these conditions of" in text


@pytest.mark.parametrize(
    ("script", "message"),
    [("@load spillway\nnonsense", "Zeek could not run"), ("", "load no Spillway package")],
)
def test_a_script_that_fails_is_an_error(tmp_path, script, message):
    (path := tmp_path / "site.zeek").write_text(script + "\n")
    log = write(tmp_path / "conn.log", [row(0, 10, GB)])
    assert message in run(log, "--policy", path, status=1).stderr
