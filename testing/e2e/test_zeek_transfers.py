"""Real transfers, from Zeek to the switch, while each part in turn restarts."""

import ftplib
import random
from contextlib import suppress
from pathlib import Path

import pytest

from spillway_lab import gridftp
from spillway_lab.lab import ALLOWED, DOWNLOADS, FOLDER, OTHER, Settings, running
from spillway_lab.network import DTN, REMOTE
from spillway_lab.processes import wait_for
from support.hosts import on_host
from support.transfers import slow_download, wait_for_row

pytestmark = [pytest.mark.lab, pytest.mark.zeek, pytest.mark.slow]


@pytest.fixture(scope="module")
def running_lab():
    with running(Settings()) as lab:
        yield lab


def in_step(lab):
    lab.bridge.wait_until("the bridge", lambda: lab.bridge.output().rstrip().endswith("in step"))


def outcome(lab, row):
    return lab.api(lambda api: api.get(row["shunt_id"], client="zeek"))


def test_an_ipv6_transfer_is_bypassed_and_logged_with_the_switchs_count(lab):
    source = gridftp.make_file(ALLOWED / "v6", 30_000_000)
    before = lab.network.firewall_bytes()
    lab.download(source, "-p", "2", ipv6=True).wait()
    assert gridftp.same_checksum(source, DOWNLOADS / "v6")
    assert lab.network.firewall_bytes() - before < 1_500_000

    def both(name, **columns):
        rows = [row for row in lab.log(name) if columns.items() <= row.items()]
        return rows if len(rows) >= 2 else None

    # Each stream has a bypass of its own.
    ended = wait_for("both ends", lambda: both("spillway", status="ended", path=str(source)))
    assert 28_000_000 < sum(row["bytes"] for row in ended) < 33_000_000
    rows = wait_for("conn.log", lambda: both("conn", **{"id.resp_p": ended[0]["resp_p"]}))
    assert sorted((row["spillway_shunt"], row["spillway_bytes"]) for row in rows) == sorted(
        (row["shunt_id"], row["bytes"]) for row in ended
    )
    assert [row for row in lab.log("weird") if row.get("uid") in {r["uid"] for r in rows}] == []


def test_a_passive_transfer_is_bypassed(lab):
    source = gridftp.make_file(ALLOWED / "passive", 10_000_000)
    # With no parallel streams, Globus's client asks for PASV and believes the answer.
    lab.download(source).wait()
    assert gridftp.same_checksum(source, DOWNLOADS / "passive")
    assert wait_for_row(lab.log, "installed", path=str(source))["resp_h"] == DTN.ipv4


def test_a_forbidden_command_revokes_the_bypass(lab):
    with slow_download(ALLOWED / "then-secret") as download:
        installed = wait_for_row(lab.log, "installed", resp_p=download.port)
        download.control.putcmd(f"RETR {OTHER}/secret")
        wait_for_row(lab.log, "ended", shunt_id=installed["shunt_id"])
        assert "the file is outside" in outcome(lab, installed).reason
        assert f"tp_dst={download.port}" not in lab.ovs.ofctl("dump-flows", "border")


@pytest.mark.parametrize("part", ["controller", "bridge"])
def test_a_watched_bypass_survives_a_restart(lab, part):
    with slow_download(ALLOWED / part) as download:
        installed = wait_for_row(lab.log, "installed", resp_p=download.port)
        lab.ovs.empty_cache()
        before, sessions = lab.network.firewall_bytes(), lab.bridge.log.read_text().count("in step")
        getattr(lab, part).stop()
        getattr(lab, part).start()
        wait_for("a new session", lambda: lab.bridge.log.read_text().count("in step") > sessions)
        assert outcome(lab, installed).status == "installed"
        assert download.finish()
        assert lab.network.firewall_bytes() - before < 10_000
    assert (
        wait_for_row(lab.log, "ended", shunt_id=installed["shunt_id"])["reason"]
        == "its connection has closed"
    )


def test_what_zeek_decides_while_the_bridge_is_away_is_made_good(lab):
    with slow_download(ALLOWED / "revoked-meanwhile") as old:
        installed = wait_for_row(lab.log, "installed", resp_p=old.port)
        lab.bridge.stop()
        old.control.putcmd(f"RETR {OTHER}/secret")
        wait_for_row(lab.log, "revoked", resp_p=old.port)
        with slow_download(ALLOWED / "begun-meanwhile") as new:
            wait_for_row(lab.log, "requested", resp_p=new.port)
            lab.bridge.start()
            wait_for_row(lab.log, "installed", resp_p=new.port)
            assert new.finish()
        assert outcome(lab, installed).status == "ended"


def test_a_lost_bridge_raises_a_notice(lab):
    lab.bridge.stop()
    wait_for(
        "the notice", lambda: "Spillway::Bridge_Lost" in {row["note"] for row in lab.log("notice")}
    )
    lab.bridge.start()
    in_step(lab)


def test_no_path_that_zeek_allows_leads_globus_to_a_file_elsewhere(lab):
    """Globus treats dots and odd bytes in its own way, so the test asks the real server."""
    root, chance, served = FOLDER / "data", random.Random(1), {}
    folders = ["", "project-x", "project-x/x", "private", "private/project-x", "x", "project-xx"]
    steps = ["..", "..", ".", "x", "project-x", "project-x", "private", "..x", "x.", ".é.", "é", ""]
    with on_host(REMOTE.name), ftplib.FTP(timeout=20) as ftp:
        ftp.connect(DTN.ipv4, gridftp.PORT)
        ftp.login()
        for name in (f"probe-{n}" for n in range(200)):
            for folder in folders:
                gridftp.make_file(root / folder / name, 0).write_text(f"{root / folder}/")
            path = "/".join([str(ALLOWED), *chance.choices(steps, k=chance.randint(1, 3)), name])
            with suppress(ftplib.error_perm):
                with ftp.transfercmd(f"RETR {path}") as data:
                    served[name] = path, data.recv(1000).decode()
                ftp.voidresp()

    def names(*statuses):
        return {Path(row.get("path", "")).name for row in lab.log() if row["status"] in statuses}

    wait_for("a row for each file", lambda: served.keys() <= names("requested", "kept", "declined"))
    granted = names("requested", "kept") & served.keys()
    outside = {name for name, (_, at) in served.items() if not at.startswith(f"{ALLOWED}/")}
    assert min(len(granted), len(outside)) >= 10
    assert [served[name] for name in granted & outside] == []


def test_a_watched_bypass_ends_when_zeek_does_and_the_next_zeek_carries_on(lab):
    with slow_download(ALLOWED / "orphan") as download:
        installed = wait_for_row(lab.log, "installed", resp_p=download.port)
        lab.zeek.stop()
        wait_for("the bypass to end", lambda: outcome(lab, installed).status == "ended")
        assert outcome(lab, installed).reason == "its client no longer watches it"
    lab.zeek.start()
    in_step(lab)
    with slow_download(ALLOWED / "next") as download:
        wait_for_row(lab.log, "installed", resp_p=download.port)
        assert download.finish()
