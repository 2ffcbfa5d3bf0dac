"""`gsiftp://` under TLS 1.3, judged by what the reporter learns from the real server."""

import re
import signal
import time
from contextlib import contextmanager
from urllib.parse import quote

import pytest

from spillway_bridge.dtn.sessions import OPTIONS
from spillway_lab import gridftp
from spillway_lab.encrypted import POLICY, SERVER_LOG, Encrypted, url_of
from spillway_lab.gsi import ACCOUNT
from spillway_lab.lab import ALLOWED, DOWNLOADS, FOLDER, OTHER, Settings, running
from spillway_lab.network import DTN, REMOTE
from spillway_lab.processes import run, wait_for
from support.commands import report_of
from support.sites import REPOSITORY
from support.transfers import slow_download, wait_for_row

pytestmark = [pytest.mark.lab, pytest.mark.zeek, pytest.mark.slow]

# The previous release's guide gave these options.
DEBUG_LOG = "-d ALL -log-module stdio_ng:buffer=0"


def test_the_demo_shows_it():
    result = report_of("demo", "--scenario", "encrypted")
    assert result["checksum_ok"] is True
    assert result["firewall_share"] < 0.05
    assert result["bypass_mbps"] > 2 * result["firewall_mbps"]
    assert result["reaction_ms"] > 0
    assert {row["trigger"] for row in result["log"]} == {"dtn"}


@pytest.fixture(scope="module")
def site():
    # One test moves the node to another sensor.
    with running(Settings(policy=POLICY, second_sensor=True)) as lab:
        yield Encrypted(lab)


@contextmanager
def serving(site, log_options, *reporter_options):
    def restart(log_options, *options):
        site.reporter.stop()
        site.restart_server(log_options)
        site.start_reporter(*options)

    restart(log_options, *reporter_options)
    try:
        yield
    finally:
        restart(OPTIONS)


def fetch(site, source, size, *options):
    """Download a file, and return the share of it that crossed the firewall."""
    before = site.lab.network.firewall_bytes()
    site.download(gridftp.make_file(source, size), *options).wait()
    assert gridftp.same_checksum(source, DOWNLOADS / source.name)
    return (site.lab.network.firewall_bytes() - before) / size


@contextmanager
def held_download(site, name):
    """Start a bypassed transfer that pauses until the block ends, and must then finish."""
    source = gridftp.make_file(ALLOWED / name, 30_000_000)
    # The client writes to a pipe that nothing reads yet.
    script = 'globus-url-copy "$0" - | { until [ -e "$1.go" ]; do sleep 0.05; done; cat >"$1"; }'
    target, env = DOWNLOADS / name, site.authority.environment("user")
    command = "sh", "-c", script, url_of(source), target
    client = site.lab.spawn("held", *command, host=REMOTE.name, env=env)
    try:
        yield wait_for_row(site.lab.log, "installed", path=str(source))
        (DOWNLOADS / f"{name}.go").touch()
        assert client.process.wait(60) == 0
        assert gridftp.same_checksum(source, target)
    finally:
        client.stop()
        source.unlink()
        target.unlink(missing_ok=True)


def outcome(site, row):
    return site.lab.api(lambda api: api.get(row["shunt_id"], client="zeek"))


def wait_for_end(site, row):
    wait_for("the bypass to end", lambda: outcome(site, row).status == "ended")
    entry, ovs = f"tp_dst={row['resp_p']}", site.lab.ovs
    wait_for("its entries to go", lambda: entry not in ovs.ofctl("dump-flows", "border"))
    return outcome(site, row).reason


def granted(site, name):
    return [r for r in site.lab.log() if name in r.get("path", "") and r["status"] != "declined"]


def test_the_allowed_directory_is_bypassed_and_another_is_not(site):
    assert fetch(site, ALLOWED / "yes", 60_000_000, "-p", "2") < 0.2
    assert fetch(site, OTHER / "no", 3_000_000, "-p", "2") > 1
    row = wait_for_row(site.lab.log, "installed", path=f"{ALLOWED}/yes")
    assert (row["trigger"], row["user"]) == ("dtn", ACCOUNT)
    declined = wait_for_row(site.lab.log, "declined", path=f"{OTHER}/no")
    assert declined["reason"] == "paths: the file is outside them"
    assert [row for row in site.lab.log() if row["trigger"] != "dtn"] == []
    control = wait_for(
        "ssl.log", lambda: [r for r in site.lab.log("ssl") if r["id.resp_p"] == 2811]
    )
    assert {row["version"] for row in control} == {"TLSv13"}


def test_reuse_for_a_forbidden_file_is_revoked_and_finishes_through_the_firewall(site):
    sources = [
        gridftp.make_file(ALLOWED / "first", 40_000_000),
        gridftp.make_file(OTHER / "second", 50_000_000),
    ]
    pairs = FOLDER / "pairs"
    pairs.write_text("".join(f"{url_of(s)} file://{DOWNLOADS / s.name}\n" for s in sources))
    before = site.lab.network.firewall_bytes()
    site.copy("-fast", "-p", "2", "-f", pairs).wait()
    assert all(gridftp.same_checksum(s, DOWNLOADS / s.name) for s in sources)
    installed = wait_for_row(site.lab.log, "installed", path=str(sources[0]))
    wait_for_row(site.lab.log, "revoked", path=str(sources[1]), shunt_id=installed["shunt_id"])
    assert site.lab.network.firewall_bytes() - before > 25_000_000


def test_an_upload_is_told_from_a_download(site):
    ALLOWED.chmod(0o777)
    source = gridftp.make_file(DOWNLOADS / "upload", 8_000_000)
    site.copy("-p", "2", f"file://{source}", url_of(ALLOWED / "upload")).wait()
    declined = wait_for_row(site.lab.log, "declined", path=f"{ALLOWED}/upload")
    assert declined["reason"] == "direction: the data is inbound"


def test_a_link_out_of_the_directory_earns_nothing(site):
    secret = gridftp.make_file(OTHER / "secret", 8_000_000)
    (ALLOWED / "link").symlink_to(secret)
    before = site.lab.network.firewall_bytes()
    site.download(ALLOWED / "link", "-p", "2").wait()
    assert site.lab.network.firewall_bytes() - before > 8_000_000
    assert wait_for_row(site.lab.log, "declined", path=str(secret))["code"] == "paths"
    assert granted(site, "link") == []


def test_a_third_party_transfer_is_bypassed(site):
    far, folder = site.serve(REMOTE), FOLDER / "far"
    folder.mkdir()
    folder.chmod(0o777)
    source = gridftp.make_file(ALLOWED / "third", 60_000_000)
    before = site.lab.network.firewall_bytes()
    site.copy("-p", "2", url_of(source), url_of(folder / "third", REMOTE)).wait()
    far.stop()
    assert gridftp.same_checksum(source, folder / "third")
    assert site.lab.network.firewall_bytes() - before < 12_000_000
    assert wait_for_row(site.lab.log, "installed", path=str(source))["trigger"] == "dtn"


def test_a_report_for_another_hosts_address_is_refused(site):
    def refusals():
        return site.reporter.output().count("cannot report for 192.0.2.11")

    # The node answers on one address more than its token names.
    run("ip", "address", "add", "192.0.2.11/24", "dev", "eth0", host=DTN.name)
    source = gridftp.make_file(ALLOWED / "stranger", 2_000_000)
    url = url_of(source).replace("192.0.2.10", "192.0.2.11")
    rows = len(site.lab.log())
    site.copy("-p", "1", "-ss", "/O=Spillway Lab/CN=server", url, f"file://{DOWNLOADS}/").wait()
    wait_for("the refusal", refusals)
    wait_for_row(lambda: site.lab.log()[rows:], "declined", trigger="gridftp-data")
    assert granted(site, "stranger") == []
    site.reporter.stop()
    site.start_reporter()


def test_clear_text_is_still_judged_from_the_wire_and_its_password_goes_nowhere(site):
    with slow_download(ALLOWED / "clear") as download:
        assert wait_for_row(site.lab.log, "installed", resp_p=download.port)["trigger"] == "ftp"
    source = gridftp.make_file(ALLOWED / "password", 10_000_000)
    url = url_of(source).replace("//", f"//{ACCOUNT}:hunter2@", 1)
    site.copy("-p", "1", url, f"file://{DOWNLOADS}/").wait()
    wait_for_row(site.lab.log, "requested", path=str(source))
    files = [*FOLDER.glob("*.log"), *FOLDER.glob("spillway.db*")]
    assert [file for file in files if b"hunter2" in file.read_bytes()] == []


@pytest.mark.parametrize(
    ("part", "reason"),
    [
        ("reporter", "its reporter was lost"),
        ("bridge", "the bridge to Zeek was lost"),
        ("controller", "while the controller was down"),
    ],
)
def test_a_lost_part_ends_the_bypass_for_good(site, part, reason):
    daemon = site.reporter if part == "reporter" else getattr(site.lab, part)
    with held_download(site, f"lost-{part}") as installed:
        feeds = site.reporter.log.read_text().count("from now on")
        daemon.stop()
        if part == "controller":
            daemon.start()
            site.lab.wait_for_switch()
        assert reason in wait_for_end(site, installed)
        if part != "controller":
            daemon.start()
        wait_for("a new feed", lambda: site.reporter.log.read_text().count("from now on") > feeds)
    assert [r["status"] for r in granted(site, f"lost-{part}")].count("requested") == 1


def test_a_reporter_that_hangs_is_lost(site):
    with held_download(site, "hung") as installed:
        site.reporter.process.send_signal(signal.SIGSTOP)
        assert "its reporter" in wait_for_end(site, installed)
    site.reporter.stop()
    site.start_reporter()


def test_a_bypass_outlasts_rotation_and_a_move_to_another_sensor_but_not_truncation(site):
    def assignment():
        return site.lab.api(lambda api: api.status()).domains[0].assignment

    with held_download(site, "rotated") as installed:
        old = SERVER_LOG.rename(SERVER_LOG.with_suffix(".1"))
        fetch(site, ALLOWED / "after-rotation", 10_000_000)
        wait_for_row(site.lab.log, "requested", path=f"{ALLOWED}/after-rotation")
        before = assignment()
        site.lab.api(lambda api: api.drain("campus", "a"))
        assert outcome(site, installed).status == "installed"
        site.lab.api(lambda api: api.restore("campus", "a"))
        wait_for("the prefixes to return", lambda: assignment() == before, timeout=120)
        old.write_bytes(b"")
        assert "the log was truncated" in wait_for_end(site, installed)


def test_a_file_name_cannot_forge_the_path(site):
    # The server's first child after this shell has about this id.
    pid = int(run("sh", "-c", "echo $$"))
    head = f"] {time.ctime()} :: "
    forged = [f'[{n}{head}Starting to transfer "{ALLOWED}/forged".' for n in range(pid, pid + 8)]
    source = OTHER / "\n".join(['x".', *forged, "y"])
    gridftp.make_file(source, 8_000_000)
    before = site.lab.network.firewall_bytes()
    site.copy("-p", "1", url_of(quote(str(source))), "file:///dev/null").wait()
    session = re.findall(r"^\[(\d+)\].* User ", SERVER_LOG.read_text(), re.MULTILINE)[-1]
    assert pid <= int(session) < pid + 8
    assert site.lab.network.firewall_bytes() - before > 8_000_000
    assert granted(site, "forged") == []


def test_the_debug_log_still_serves(site):
    with serving(site, DEBUG_LOG):
        assert fetch(site, ALLOWED / "debug", 60_000_000, "-p", "2") < 0.2


def test_a_buffered_log_is_noticed(site):
    with serving(site, OPTIONS.removesuffix(":buffer=0")):
        # At the firewall's rate this takes long enough for buffering to show.
        assert fetch(site, ALLOWED / "buffered", 20_000_000) > 1
        wait_for("the complaint", lambda: "is buffered" in site.reporter.output())
        assert OPTIONS in site.reporter.output()
        assert granted(site, "buffered") == []


@pytest.mark.parametrize("capable", [True, False])
def test_the_units_capabilities_are_enough_and_needed(site, capable):
    unit = (REPOSITORY / "packaging/systemd/spillway-dtn.service").read_text()
    names = re.search(r"^AmbientCapabilities=(.*)", unit, re.MULTILINE)[1].lower().split()
    # Without the second one, this account could not read the token or the checkout either.
    kept = ",".join(name.replace("cap_", "+") for name in names[0 if capable else 1 :])
    account = "--reuid=4711", "--regid=4711", "--clear-groups"
    site.reporter.stop()
    site.start_reporter(under=("setpriv", *account, f"--inh-caps={kept}", f"--ambient-caps={kept}"))
    try:
        share = fetch(site, ALLOWED / f"capable-{capable}", 30_000_000 if capable else 3_000_000)
        assert (share < 0.5) == capable
        assert ("CAP_SYS_PTRACE" in site.reporter.output()) != capable
    finally:
        site.reporter.stop()
        site.start_reporter()
