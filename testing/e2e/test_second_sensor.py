"""The lab with two sensor groups, where the guide's site has one."""

import ftplib
from contextlib import closing

import pytest

from spillway_lab import gridftp
from spillway_lab.lab import ALLOWED, Settings, running
from spillway_lab.network import CAMPUS, DTN, REMOTE
from spillway_lab.processes import wait_for
from support.firewalls import crosses, udp_pair
from support.hosts import Tap, on_host
from support.transfers import slow_download, wait_for_row

pytestmark = pytest.mark.lab


@pytest.fixture
def running_lab(request):
    zeek = request.node.get_closest_marker("zeek") is not None
    with running(Settings(zeek=zeek, second_sensor=True)) as lab:
        yield lab


@pytest.mark.parametrize("family", ["ipv4", "ipv6"])
def test_each_sensor_group_gets_both_directions_of_its_hosts(lab, family):
    with Tap("sensor-a") as a, Tap("sensor-b") as b:
        for host, expected in ((DTN, (True, False)), (CAMPUS, (False, True))):
            near, far = udp_pair(family, host)
            with near, far:
                for marker in (crosses(near, far), crosses(far, near)):
                    assert (a.has(marker), b.has(marker)) == expected


@pytest.mark.zeek
@pytest.mark.usefixtures("early_bypass")
def test_a_watched_bypass_does_not_outlast_a_move_to_another_sensor(lab):
    def assignment():
        return lab.api(lambda api: api.status()).domains[0].assignment

    before = assignment()
    with on_host(REMOTE.name):
        early = ftplib.FTP(timeout=20)
        early.connect(DTN.ipv4, gridftp.PORT)
    with closing(early), slow_download(ALLOWED / "moved") as download:
        early.login()
        early.sendport(REMOTE.ipv4, 50000)
        installed = wait_for_row(lab.log, "installed", resp_p=download.port)
        lab.api(lambda api: api.drain("campus", "a"))
        assert "sensor" in wait_for_row(lab.log, "ended", shunt_id=installed["shunt_id"])["reason"]
        lab.api(lambda api: api.restore("campus", "a"))
        wait_for("the prefixes to return", lambda: assignment() == before, timeout=120)

        def a_new_session_is_bypassed():
            with slow_download(ALLOWED / "back", 1_000_000) as fresh:

                def answers():
                    statuses = {r["status"] for r in lab.log() if r["resp_p"] == fresh.port}
                    return statuses & {"installed", "refused"}

                return "installed" in wait_for("the controller's answer", answers)

        wait_for("the sensor to be trusted again", a_new_session_is_bypassed)
        # No data connection comes, so only an early bypass is asked for.
        # Zeek has missed nothing of this session, but it might have.
        early.putcmd(f"RETR {download.source}")
        assert "sensor" in wait_for_row(lab.log, "refused", resp_p=50000)["reason"]
