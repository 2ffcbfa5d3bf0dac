"""How the controllers' stores and etcd catch up with each other, and how etcd is reached."""

import asyncio
import sqlite3
import time
from contextlib import closing

import pytest

from spillway.api.client import Client
from spillway.api.holds import HoldRequest
from spillway_lab.processes import wait_for
from support import sites
from support.controllers import BOTH, url_of
from support.sites import block, bypass

pytestmark = [pytest.mark.lab, pytest.mark.slow, pytest.mark.needs("etcd")]

A, B = url_of("a"), url_of("b")


def add_block(controllers, name, address, url=BOTH):
    assert controllers.api(lambda api: api.request(name, block(address)), url).confirmed


def is_ready(status):
    return status.switches and status.switches[0].state == "ready"


def rows(path, query):
    with closing(sqlite3.connect(path)) as db:
        return db.execute(query).fetchall()


def test_a_released_store_moves_to_etcd_and_back_whole(controllers):
    toml = sites.TOML + sites.SECOND_DOMAIN
    (controllers.folder / "a").mkdir()
    with closing(sqlite3.connect(store := controllers.folder / "a/spillway.db")) as db:
        db.executescript((sites.REPOSITORY / "testing/unit/store-format-6.sql").read_text())
        later = "json_set(state, '$.since', :now, '$.until', :now + 3600)"
        db.execute(f"UPDATE holds SET state = {later}", {"now": time.time()})
        db.execute("UPDATE holds SET state = json_remove(state, '$.until_uptime')")
        db.commit()
    # The rows would be pruned once they are older than the retention.
    toml += '[store]\nretention = "3000d"\n'
    queries = (
        "SELECT client, id, request, requested_at, ended_at, end_reason FROM shunts ORDER BY 1, 2",
        "SELECT seq, at, actor, event, detail FROM audit WHERE seq <= 12",
    )
    released = [rows(store, query) for query in queries]

    def check(url):
        assert controllers.blocks(url) == {"stop", "wide"}
        held = controllers.api(Client.holds, url)
        assert [each.reason for each in (*held.holds, *held.revokes)] == [
            "drill",
            "wrong directory",
        ]
        assert controllers.api(Client.status, url).domains[0].groups[1].state == "drained"
        assert controllers.entries().keys() == entries

    controllers.add_switch()
    controllers.start("a", toml, alone=True)
    controllers.until("a", is_ready)
    entries = controllers.entries().keys()
    controllers.stop("a")
    controllers.start("a", toml)
    assert controllers.settled() == "a"
    controllers.start("b", toml)
    controllers.settled()
    controllers.spillway("handover")
    check(B)
    controllers.stop("a", "b")
    for name in "ba":
        controllers.start(name, toml, alone=True)
        if name == "a":
            controllers.until("a", lambda status: status.switches[0].state == "disputed")
            controllers.spillway("adopt", "border", url=A)
        assert controllers.until(name, is_ready).election is None
        check(url_of(name))
        controllers.stop(name)
    assert [rows(store, query) for query in queries] == released


@pytest.mark.parametrize("from_snapshot", [True, False])
def test_a_running_leader_fills_a_restored_etcd_again(controllers, tmp_path, from_snapshot):
    controllers.start_both()
    add_block(controllers, "old", "198.51.100.1")
    add_block(controllers, "removed", "198.51.100.2")
    controllers.etcd.save(snapshot := tmp_path / "snapshot")
    controllers.spillway("shunts", "remove", "removed")
    add_block(controllers, "new", "198.51.100.3")
    controllers.etcd.restore(snapshot if from_snapshot else None)
    wait_for("a confirmation", lambda: controllers.api(lambda api: api.revoke("none")).confirmed)
    assert controllers.settled() == "a"

    controllers.kill("a")
    controllers.stop("b")
    controllers.start("c")
    assert controllers.settled() == "c"
    assert controllers.blocks(url_of("c")) == {"old", "new"}


def test_a_switch_that_remembers_more_than_a_snapshot_locks_no_controller_out(
    controllers, tmp_path
):
    controllers.start_both()
    add_block(controllers, "old", "198.51.100.1")
    controllers.etcd.save(snapshot := tmp_path / "snapshot")
    for _ in range(3):
        controllers.spillway("handover")
        leader = controllers.settled()
    known = controllers.status(leader).election.generation
    controllers.stop("a", "b")
    controllers.etcd.restore(snapshot)
    controllers.start("c")
    assert controllers.settled() == "c"
    assert controllers.status("c").election.generation > known
    assert controllers.daemons["c"].has_said("which etcd had forgotten")
    add_block(controllers, "new", "198.51.100.3", url_of("c"))
    assert controllers.blocks(url_of("c")) == {"old", "new"}


def test_with_no_etcd_and_no_leader_one_controller_runs_alone_and_then_returns(controllers):
    controllers.start_both()
    controllers.api(lambda api: api.request("running", bypass()))
    add_block(controllers, "scanner", "198.51.100.1")
    live = "SELECT count(*) FROM shunts WHERE ended_at IS NULL"
    wait_for("the copy", lambda: rows(controllers.folder / "b/spillway.db", live) == [(2,)])
    [member] = controllers.etcd.members
    member.stop()
    controllers.kill("a")
    said = controllers.spillway("hold", "all", "--yes", status=1)
    assert (
        f"no leader was found: no controller at {A}: nothing listens there; {B} stands by" in said
    )
    assert "This controller cannot take over" in controllers.spillway("status")
    assert "etcd cannot be used" in controllers.spillway("doctor", status=1)

    controllers.stop("b")
    controllers.start("b", alone=True)
    controllers.until("b", is_ready)
    controllers.spillway("hold", "all", "--yes")
    assert [shunt.id for shunt in controllers.api(Client.shunts)] == ["scanner"]

    member.start()
    controllers.stop("b")
    controllers.start("b")
    assert controllers.settled() == "b"
    controllers.start("a")
    controllers.settled()
    controllers.spillway("handover")
    assert [hold.target for hold in controllers.api(Client.holds, A).holds] == ["all"]
    assert [shunt.id for shunt in controllers.api(Client.shunts, A)] == ["scanner"]


@pytest.mark.parametrize("was_in_etcd", [False, True])
def test_what_was_made_alone_is_brought_in_though_another_has_led(controllers, was_in_etcd):
    if was_in_etcd:
        controllers.start_both()
        add_block(controllers, "removed", "198.51.100.1")
        controllers.stop("b", "a")
    else:
        controllers.add_switch()
    controllers.start("a", alone=True)
    controllers.until("a", is_ready)
    add_block(controllers, "precious", "198.51.100.2", A)
    controllers.api(lambda api: api.hold("incident", HoldRequest(target="all", duration=600)), A)
    controllers.stop("a")

    controllers.start("b")
    controllers.until("b", lambda it: it.switches and it.switches[0].state == "disputed")
    controllers.api(lambda api: api.revoke("removed"))
    controllers.api(lambda api: api.hold("other", HoldRequest(target="all", duration=600)))
    controllers.start("a")
    controllers.until("a", is_ready)
    assert controllers.settled() == "a"
    controllers.spillway("handover")
    assert controllers.settled() == "b"
    assert controllers.blocks() == {"precious"}
    assert {hold.id for hold in controllers.api(Client.holds).holds} == {"incident", "other"}


def test_more_blocks_than_one_transaction_takes_all_reach_the_standby(controllers):
    toml = sites.with_keys(sites.LARGE, "clients.admin", "rate = 1e5\nburst = 100000")
    controllers.add_switch()
    controllers.start("a", toml, alone=True)
    controllers.until("a", is_ready)
    names = [f"198.18.{number // 250}.{number % 250}" for number in range(500)]

    async def add(api, some):
        for start in range(0, len(some), 150):
            asked = (api.request(name, block(name)) for name in some[start : start + 150])
            await asyncio.gather(*asked)

    controllers.api(lambda api: add(api, names[:300]), A)
    controllers.stop("a")
    controllers.start("a", toml)
    controllers.settled()
    controllers.start("b", toml)
    controllers.settled()
    controllers.api(lambda api: add(api, names[300:]))
    assert controllers.api(lambda api: api.revoke("flush")).confirmed
    controllers.kill("a")
    assert controllers.settled() == "b"
    assert controllers.blocks() == set(names)


def test_each_wrong_credential_is_named_and_a_reload_mends_it(controllers):
    etcd, toml = controllers.etcd, sites.SENSOR_ONLY
    etcd.leader()
    guide = (sites.REPOSITORY / "docs/reference/standby.md").read_text()
    for line in guide.rpartition("```sh\n")[2].partition("```")[0].splitlines():
        etcd.ctl(*line.replace("user add spillway", "user add spillway:secret").split()[1:])
    etcd.ctl("user", "add", "root:root")
    etcd.ctl("auth", "enable")
    for name, password in {"right": "secret\r\n", "wrong": "guess"}.items():
        (controllers.folder / name).write_text(password)
    login = {"user": "spillway", "password_file": "../right"}
    client = str(etcd.folder / "etcd-client.pem")

    def says(text):
        controllers.until("a", lambda status: text in str(status.election.problem))

    controllers.start("a", toml)
    says("user name is empty")
    controllers.reload("a", toml, **login | {"password_file": "../wrong"})
    says("invalid user ID or password")
    controllers.reload("a", toml, **login, ca=client)
    says("its certificate is refused")
    controllers.reload("a", toml, **login)
    assert controllers.settled() == "a"

    # A restart makes etcd forget the token.
    etcd.members[0].stop()
    etcd.members[0].start()
    wait_for("a confirmation", lambda: _is_stored(controllers))
    controllers.start("b", toml, **login, name="a")
    controllers.until("b", lambda it: "another controller is named a" in str(it.election.problem))
    controllers.start("c", toml, **login, prefix="/another/")
    controllers.until("c", lambda status: "permission denied" in str(status.election.problem))


def _is_stored(controllers):
    controllers.api(lambda api: api.hold("h", HoldRequest(target="all", duration=600)), A)
    return controllers.api(lambda api: api.release_hold("h"), A).confirmed
