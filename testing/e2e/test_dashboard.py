"""The dashboard in Chromium, against the real controller and Open vSwitch."""

import asyncio
import re

import pytest
from playwright.async_api import async_playwright, expect

from spillway.api.client import DEFAULT_URL
from spillway.api.messages import Refusal
from spillway.backends.openflow.enforcer import OpenFlowEnforcer
from spillway.model.shunt import Key
from spillway.sensors.balancer import Balancer
from support import browser, sites
from support.sensors import capture, start_agent

pytestmark = [pytest.mark.lab, pytest.mark.needs("chromium")]
expect.set_options(timeout=30_000)

HOSTILE = '<img src=x onerror="document.title=1"><script>document.title=1</script>'
REFRESH = "document.dispatchEvent(new Event('refresh'))"


@pytest.fixture
async def page(harness):
    """Give a page, and check that no script fails and that no URL is foreign or has a token."""
    urls, errors = [], []
    async with async_playwright() as playwright:
        chromium = await browser.launch(playwright)
        made = await chromium.new_page(viewport={"width": 1360, "height": 1000})
        made.on("request", lambda request: urls.append(request.url))
        made.on("pageerror", lambda error: errors.append(error))
        made.on("console", lambda said: "Policy" in said.text and errors.append(said.text))
        yield made
        await chromium.close()
    assert not errors
    assert [url for url in urls if not url.startswith(DEFAULT_URL) or "-token-" in url] == []


async def sign_in(page, client="admin"):
    await page.goto(DEFAULT_URL)
    await expect(page.get_by_label("Token")).to_be_focused()
    await page.keyboard.insert_text(sites.token_of(client))
    await page.keyboard.press("Enter")


async def add(harness, name, port, **options):
    await harness.zeek.request(name, sites.bypass(sites.flow(port), **options))


def rows(page):
    return page.locator("#shunts tbody tr")


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


async def test_an_operator_revokes_holds_and_releases_by_keyboard_alone(harness, page):
    async def tab_to(name):
        for _ in range(30):
            await page.keyboard.press("Tab")
            if await button(page, name).evaluate("b => b === document.activeElement"):
                return await page.keyboard.press("Enter")
        pytest.fail(f"Tab never reaches {name}")

    await harness.start()
    for port, policy in enumerate(["genomes", "genomes", "genomes", "sky"], 1):
        await add(harness, f"s{port}", port, policy=policy)
    await sign_in(page)
    await expect(rows(page)).to_have_count(4)
    await tab_to("Revoke zeek/s2")
    await page.keyboard.type("odd peer\n")
    assert (await harness.ended("zeek", "s2")).reason == "revoked by admin: odd peer"
    await expect(page.locator("#history")).to_contain_text("revoked by admin: odd peer")

    await tab_to("Hold genomes")
    await expect(page.locator("#preview")).to_contain_text(re.compile("firewall.*ends 2 shunts"))
    assert len(await harness.admin.shunts()) == 3
    await page.keyboard.type("incident\n")
    await expect(page.get_by_role("region", name="Holds")).to_contain_text("incident")
    await expect(page.locator("#notice")).to_contain_text("Holding genomes")
    assert [shunt.id for shunt in await harness.admin.shunts()] == ["s4"]
    assert harness.controller.status().domains[0].shunts == {
        "bypass": 1,
        "whitelist": 0,
        "block": 0,
    }

    await tab_to("Release")
    await page.keyboard.press("Tab")
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("region", name="Holds")).to_have_count(0)
    await add(harness, "again", 9, policy="genomes")


async def test_a_revoke_shows_while_it_stands_and_an_operator_can_undo_it(harness, page):
    await harness.start()
    for port in range(1, 12):
        await add(harness, f"s{port}", port)
        await harness.admin.revoke(f"s{port}", client="zeek", reason=HOSTILE)
    card = page.get_by_role("region", name="Revokes in force")
    await sign_in(page, "viewer")
    await expect(card.locator("tbody tr")).to_have_count(10)
    await expect(card).to_contain_text("These are the newest 10")
    await expect(card).to_contain_text(HOSTILE)
    await expect(card.get_by_role("button")).to_have_count(0)
    await page.set_viewport_size({"width": 380, "height": 800})
    assert await card.locator("th").evaluate_all("all => all.every(th => th.offsetWidth > 80)")
    await button(page, "Sign out").click()
    await expect(page.locator("#revokes")).to_be_empty()

    await sign_in(page)
    with pytest.raises(Refusal, match="admin revoked zeek/s11"):
        await add(harness, "too-soon", 11)
    await card.get_by_role("button", name="Undo zeek/s11: ").click()
    await button(page.locator("dialog"), "Undo").click()
    await expect(card).not_to_contain_text("zeek/s11")
    await expect(card).to_contain_text("zeek/s1: ")
    await expect(card).not_to_contain_text("These are the newest")
    await add(harness, "again", 11)


async def test_a_reader_sees_hostile_text_as_text_in_both_themes_and_changes_nothing(harness, page):
    await harness.start(sites.with_standing())
    assert not await harness.reload("[broken")
    await add(harness, "odd", 1, policy=HOSTILE, user=HOSTILE, path=f"/\u202egpj\n{HOSTILE}")
    for client, why in (("nobody", "does not know"), ("zeek", "operator's or a reader's")):
        await sign_in(page, client)
        await expect(page.locator("#sign-in-error")).to_contain_text(why)
    await sign_in(page, "viewer")
    await expect(page.locator("#identity")).to_have_text("viewer · read-only")
    await expect(page.get_by_label("Problems")).to_contain_text("The reload failed")
    await expect(page.get_by_label("Around the firewall")).to_contain_text("perfsonarStanding")
    await button(page, "Details zeek/odd").click()
    await expect(page.locator("dialog")).to_contain_text(r"/\u{202e}gpj\u{a}" + HOSTILE)
    await expect(page.get_by_role("button", name=re.compile("Revoke|Hold"))).to_have_count(0)
    await expect(page.locator("main img, dialog img, body script")).to_have_count(0)
    await page.keyboard.press("Escape")
    forced = """import('./dashboard/api.js').then((api) =>
        api.call('DELETE', 'shunts/odd', {query: {client: 'zeek'}})).catch((e) => e.status)"""
    assert await page.evaluate(forced) == 403

    body = page.locator("body")
    await page.emulate_media(color_scheme="dark")
    await expect(body).to_have_css("background-color", "rgb(15, 20, 26)")
    await page.get_by_label("Theme").select_option("light")
    await expect(body).to_have_css("background-color", "rgb(243, 245, 248)")
    await button(page, "Details zeek/odd").hover()
    await expect(page.locator("#shunts")).to_contain_text("paused")
    await page.set_viewport_size({"width": 380, "height": 800})
    assert await page.evaluate("document.documentElement.scrollWidth") <= 380


async def test_rows_in_use_stay_put_and_a_lost_controller_shows(harness, page):
    await harness.start()
    for port in (1, 2, 3):
        await add(harness, f"s{port}", port, policy="p", path=f"/data/file-{port}")
    await sign_in(page)
    aim = button(page, "Revoke zeek/s2")
    await aim.hover()
    place = await aim.bounding_box()
    await harness.zeek.revoke("s1")
    for port in range(4, 10):
        await add(harness, f"s{port}", port, policy=f"policy-{port}")
    await expect(rows(page)).to_have_count(9)
    await expect(rows(page).first).to_have_class("ended")
    assert await aim.bounding_box() == place

    await page.mouse.move(0, 0)
    await expect(rows(page)).to_have_count(8)
    await page.get_by_text("file-3").select_text()
    await harness.zeek.revoke("s2")
    await expect(rows(page).first).to_have_class("ended")
    assert (await page.evaluate("getSelection().toString()")).strip() == "file-3"

    await harness.stop()
    await expect(page.locator("#link")).to_contain_text("Lost the controller")
    await harness.start()
    await expect(page.locator("#link")).to_have_text("Live")


async def test_figures_that_are_old_or_unknown_do_not_pass_for_live(harness, page):
    await harness.start(sites.TOML + sites.SECOND_DOMAIN + "observe_only = true\n")
    await add(harness, "s1", 1, policy="genomes")
    await sign_in(page)
    await expect(page.get_by_label("Problems").get_by_text("observe-only")).to_have_text(
        "annex: observe-only, so no shunt is installed"
    )
    policy = page.locator(".reasons strong")
    await expect(policy).to_have_text("0 b/s")
    harness.point_switch_at(1)
    await expect(policy).to_have_text("\N{EN DASH}")

    # A hidden tab asks nothing more.
    hide = "(value) => Object.defineProperty(document, 'hidden', {value, configurable: true})"
    await page.evaluate(hide, True)
    await expect(page.locator("#link")).to_contain_text("Waiting for the controller")
    await expect(page.locator("body")).to_have_class("lost")
    await page.evaluate(hide, False)
    await page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
    await expect(page.locator("#link")).to_have_text("Live")


async def test_shunts_are_sorted_by_rate_and_filtered_by_action(harness, page, monkeypatch):
    rates = {"middling": 2e6, "unknown": None, "fast": 1e10, "slow": 9e3}
    await harness.start()
    for port, name in enumerate(rates, 1):
        await add(harness, name, port)
    await harness.other.request("barred", sites.block())
    rates["barred"] = 5.0
    monkeypatch.setattr(OpenFlowEnforcer, "rate", lambda _, key: rates[key.id])
    await sign_in(page)
    order = ["fast", "middling", "slow", "barred", "unknown"]
    await expect(rows(page)).to_have_text([re.compile(name) for name in order])
    await page.get_by_role("button", name="Rate").click()
    await expect(rows(page)).to_have_text([re.compile(name) for name in reversed(order)])
    await page.get_by_label("Action", exact=True).select_option("block")
    await expect(rows(page)).to_have_text([re.compile("other/barred")])
    await expect(page.locator("#shunts")).to_contain_text("of 1 that match, among 5")


async def test_every_mode_and_a_cluster_is_drawn(harness, page):
    for toml, words in (
        (sites.CLUSTER, "of 4 active"),
        (sites.INLINE, "Direct"),
        (sites.PASSIVE, "Taps"),
    ):
        await harness.start(toml)
        if page.url == "about:blank":
            await sign_in(page)
            await expect(page.get_by_role("region", name="Firewalls")).to_contain_text("fw4")
        await page.evaluate(REFRESH)
        await expect(page.locator(".picture")).to_contain_text(re.compile(f"{words}.*0 b/s"))
        await expect(page.get_by_role("region", name="Sensors")).to_contain_text("192.0.2.")
        await harness.stop()


async def test_ten_thousand_shunts_are_searched_sorted_and_paged(harness, page):
    toml = sites.with_keys(sites.TOML, "switches.border", "max_entries = 50000")
    # Reading so large a table over and over would take most of the test's time.
    settings = '[openflow]\npoll_interval = "10m"\n'
    await harness.start(sites.with_keys(toml, "clients.admin", "burst = 20000"), settings)
    numbers = iter(range(1, 10_001))

    async def install():
        for n in numbers:
            match = sites.flow(n, resp_h=f"198.51.100.{n % 100}", proto="udp")
            request = sites.bypass(match, user=f"user-{n}-x", lifetime=20.0 * (11_000 - n))
            await harness.controller.shunts.request(Key("admin", f"s{n}"), request)

    await asyncio.gather(*(install() for _ in range(20)))
    await sign_in(page)
    shunts, search = page.locator("#shunts"), page.get_by_label("Search shunts")
    await expect(shunts).to_contain_text("25 of 10,000")
    await button(page, "Time left").click()
    await expect(rows(page).first).to_contain_text("user-10000-x")
    await button(page, "Next").click()
    await expect(rows(page).first).to_contain_text("user-9975-x")
    await page.keyboard.press("/")
    await page.keyboard.insert_text("198.51.100.4/31")
    await expect(shunts).to_contain_text("of 200 that match")
    await search.fill("USER-777-x")
    await expect(rows(page)).to_have_count(1)
    await expect(search).to_be_focused()


async def test_a_failing_store_and_a_dead_job_are_problems(harness, page, monkeypatch):
    await harness.start()
    (harness.folder / "spillway.db").rename(harness.folder / "elsewhere")
    monkeypatch.setattr(Balancer, "_converge", lambda _: 1 / 0)
    await sign_in(page)
    problems = page.get_by_role("list", name="Problems")
    await expect(problems).to_contain_text("The store cannot be written: its file has been deleted")
    await expect(problems).to_contain_text("balancer of campus has failed: ZeroDivisionError")


async def test_a_sensor_only_site_shows_its_filters_and_claims_no_firewall(harness, page):
    await harness.start(sites.SENSOR_ONLY)
    with capture("capture") as tap:
        agent = start_agent(harness.folder, "sensor-1", tap.name)
        try:
            await sign_in(page)
            sensors = page.get_by_role("region", name="Sensors of campus")
            await expect(sensors).to_contain_text("capture (native)")
            await expect(sensors).to_contain_text("disconnected")
            await expect(page.get_by_label("Problems")).to_contain_text("not connected: sensor-2")
            await add(harness, "a", 1)
            total = page.get_by_role("region", name="Around the sensors")
            await expect(total).to_contain_text("1 whitelist")
            await expect(total).to_contain_text("Not known")
            await expect(page.locator("body")).not_to_contain_text("firewall", ignore_case=True)
        finally:
            agent.stop()
