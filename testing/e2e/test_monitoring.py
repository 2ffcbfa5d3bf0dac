"""The health routes, the metrics, and the example alerts that rest on them."""

import re

import pytest

from spillway.api.messages import Code, Refusal
from spillway.api.tokens import read_token
from spillway.http.monitoring import GAUGES
from spillway.storage.database import Database
from support import sites
from support.commands import spillway
from support.monitoring import ONLY_WITH_ETCD, get, scrape, total, unready
from support.sites import REPOSITORY, block, bypass

pytestmark = pytest.mark.lab


def disk_full(*_):
    raise OSError("the disk is full")


async def test_health_and_readiness_need_no_token(harness, monkeypatch):
    await harness.start()
    assert await get("/readyz") == (200, '{"ready":true,"switches":true,"store":true,"tasks":true}')
    assert (await get("/metrics"))[0] == 401

    await harness.zeek.request("a", bypass())
    with monkeypatch.context() as patch:
        patch.setattr(Database, "write", disk_full)
        await harness.zeek.revoke("a")
        assert await unready() == {"store"}
        assert total(await scrape(), "store_unsaved_changes") == 1
    await harness.controller.store.probe()
    harness.point_switch_at(1)
    await harness.until_state("disconnected")
    assert await unready() == {"switches"}
    assert await get("/healthz") == (200, '{"alive":true,"ready":false}')
    assert total(await scrape(), "switch_state", state="disconnected") == 1


async def test_the_metrics_tell_what_has_happened(harness, monkeypatch):
    await harness.start()
    before = await scrape()
    await harness.zeek.request("a", bypass())
    await harness.zeek.request("a", bypass())
    with pytest.raises(Refusal):
        await harness.zeek.request("b", block())
    await harness.zeek.report_load("zeek-1", 0.25)
    await spillway("hold 192.0.2.99 --for 1h --reason test --yes")
    assert await harness.reload()
    assert not await harness.reload("oops")
    monkeypatch.setattr(Database, "write", disk_full)
    with pytest.raises(Refusal):
        await harness.admin.request("c", block())
    await harness.zeek.report_load("zeek-2", 0.5)
    now = await scrape()

    def grown(name, **labels):
        return total(now, name, **labels) - total(before, name, **labels)

    assert grown("requests_total", client="zeek", action="bypass", outcome="installed") == 1
    assert grown("requests_total", client="zeek", action="block", outcome="forbidden") == 1
    assert grown("requests_total", client="admin", outcome="unavailable") == 1
    assert grown("install_seconds_count") == 1
    assert grown("install_seconds_sum") > 0
    assert grown("store_errors_total") > 0
    assert grown("reloads_total", outcome="done") == grown("reloads_total", outcome="failed") == 1
    assert grown("last_reload_failed") == grown("holds") == grown("shunts", action="bypass") == 1
    assert total(now, "table_entries", switch="border") == len(harness.flows())
    assert total(now, "sensor_load_ratio", sensor="zeek-2") == 0.5


async def test_a_sensor_group_has_one_state_also_while_it_fills(harness, cables):
    await harness.start()
    assert (await harness.admin.drain("campus", "b")).confirmed
    await harness.admin.restore("campus", "b")
    samples = await scrape()
    assert total(samples, "sensor_group_state", group="b", state="filling") == 1
    assert total(samples, "sensor_group_state", group="b") == 1


async def test_the_alerts_and_the_manual_name_what_is_exported(harness):
    reporter = 'role = "reporter"\naddresses = ["192.0.2.10"]\nreport_to = "zeek"\n'
    await harness.start(sites.CLUSTER + f'[clients.dtn]\ntoken_sha256 = "{"d" * 64}"\n{reporter}')
    await harness.zeek.request("a", bypass())
    await harness.zeek.report_load("zeek-1", 0.25)
    samples = [s for s in await scrape() if s.name.startswith("spillway_")]
    rules = (REPOSITORY / "packaging/prometheus/alerts.yml").read_text().split("- alert:")[1:]
    assert rules
    for rule in rules:
        for name, selector in re.findall(r"(spillway_\w+)(\{.*?\})?", rule):
            found = [sample.labels for sample in samples if sample.name == name]
            if name in ONLY_WITH_ETCD:
                continue
            assert found, name
            assert set(re.findall(r"\$labels\.(\w+)", rule)) <= found[0].keys(), rule
            for label, negated, values in re.findall(r'(\w+)(!?)[=~]+"(.*?)"', selector):
                known = set(Code) | {"installed"} if negated else {each[label] for each in found}
                assert set(values.split("|")) <= known, rule

    manual = (REPOSITORY / "docs/reference/metrics.md").read_text()
    described = set(re.findall(r"`spillway_(\w+)`", manual))
    exported = {sample.name for sample in samples} | ONLY_WITH_ETCD
    # The tests of a sensor-only domain scrape these.
    exported |= {name for name in GAUGES if name.startswith("filter_")}
    assert described == {re.sub("^spillway_|_(bucket|count|sum)$", "", name) for name in exported}


async def test_the_config_and_the_tokens_of_init_work_as_they_are(harness):
    await spillway(f"init {harness.folder}")
    tokens = {
        name: read_token(harness.folder / f"{name}.token") for name in ("admin", "prometheus")
    }
    await harness.start((harness.folder / "spillway.toml").read_text(), settings="")
    assert "ready" in await spillway("status", tokens["prometheus"])
    await spillway("hold all --for 1h --reason test --yes", tokens["admin"])
