"""The page at /ui, in a real browser. Its clock is the test's, so that no test waits for the page's next look."""

import asyncio
import contextlib

import pytest
import pytest_asyncio

from support.observability.browser import chromium
from support.waiting import PATIENCE, wait_until

from .fleet import HOSTILE, HOSTILE_ID, INFER_KEY, MANAGE_KEY, model_in, send_slow_request, start_sequence, status

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    async with chromium() as browser:
        yield browser


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def page(browser, fleet):
    """The browser gives the key only when it is asked for one."""
    page = await (await browser.new_context(http_credentials={"username": "", "password": MANAGE_KEY})).new_page()
    page.complaints, page.asked = [], []
    page.on("console", lambda message: page.complaints.append(message.text))
    page.on("pageerror", lambda error: page.complaints.append(str(error)))
    page.on("dialog", lambda dialog: page.complaints.append(dialog.message))
    page.on("request", lambda request: page.asked.append(request.url))
    await page.clock.install()
    await page.goto(f"http://127.0.0.1:{fleet.http_port}/ui")
    return page


async def shows(page, selector, *texts):
    async with asyncio.timeout(2 * PATIENCE):
        while not any(all(text in one for text in texts) for one in await page.locator(selector).all_inner_texts()):
            await page.clock.run_for(2000)
            await asyncio.sleep(0.2)


@contextlib.asynccontextmanager
async def answering(page, **response):
    """For what this fleet cannot be made to say quickly."""
    await page.route("**/v2/fleet/status", lambda route: route.fulfill(**response))
    try:
        yield
    finally:
        await page.unroute_all(behavior="ignoreErrors")


async def test_the_page_follows_the_fleet_and_shows_hostile_names_as_text(page, fleet):
    await shows(page, "header", "1 gateway", "1 worker", "Live")
    start_sequence(fleet), send_slow_request(fleet)
    await shows(page, ".model", HOSTILE, "1 ready", "Batch size", "of 8", "p99", " ms")
    await shows(page, ".model", "tally", "Sequences", "1 of 8")
    await shows(page, ".model", "broken", "failed", "<b>none</b>")
    await shows(page, ".problem", "1 of 2 instances down", "uneven", "/uneven/1/1", "no room for the weights")
    await shows(page, ".model", "uneven", "1 failed", "1 ready", "no room for the weights")
    await shows(page, "#slowest li", HOSTILE, HOSTILE_ID)
    assert await page.locator("main :is(img, script)").count() == 0
    assert await page.locator("#totals .accent .line").evaluate("line => line.getBBox().height") > 50
    origin = f"http://127.0.0.1:{fleet.http_port}"
    assert (set(page.asked), page.complaints) == ({f"{origin}/ui", f"{origin}/v2/fleet/status"}, [])


async def test_the_policy_forbids_markup_and_other_scripts_and_other_hosts(page, fleet):
    with pytest.raises(Exception, match="TrustedHTML"):
        await page.evaluate("document.body.innerHTML = '<b>'")
    await page.evaluate("document.addEventListener('securitypolicyviolation', e => window.refused = e.blockedURI)")
    elsewhere = f"http://127.0.0.1:{fleet.metrics_port}/metrics"
    assert await page.evaluate("url => fetch(url, {mode: 'no-cors'}).then(() => 'sent', () => 'no')", elsewhere) == "no"
    with pytest.raises(Exception, match=r"Trusted|Content Security Policy"):
        await page.add_script_tag(content="window.ran = true")


async def test_findings_and_kv_use_are_shown_as_text(page, fleet):
    summary = status(fleet)
    summary["findings"] = [
        {"cause": "cpu_saturation", "model": HOSTILE, "evidence": "<i>so</i>", "remedy": "<u>do</u>"}
    ]
    model_in(summary, "puppet")["instances"][0]["kv_use"] = 0.42
    async with answering(page, json=summary):
        await shows(page, ".finding", "CPU saturation", HOSTILE, "<i>so</i>", "<u>do</u>")
        await shows(page, ".model", "puppet", "KV cache", "42%")


async def test_the_page_filters_and_follows_the_colour_scheme(page):
    await shows(page, ".model", "tally")
    await page.fill("#filter", "TAL")
    assert await page.locator(".model h3").all_inner_texts() == ["tally"]
    await page.fill("#filter", "")
    reds = []
    for scheme in ("light", "dark"):
        await page.emulate_media(color_scheme=scheme)
        reds.append(await page.evaluate(r"Number(getComputedStyle(document.body).backgroundColor.match(/\d+/)[0])"))
    assert reds[0] > 200 and reds[1] < 50


async def test_the_page_says_when_the_fleet_or_the_gateway_is_away_and_recovers(page, fleet):
    await shows(page, "#link", "Live")
    async with answering(page, status=503, json={"error": "the gateway is not connected to NATS"}):
        await shows(page, "#notice", "not connected to NATS")
    fleet.gateway_process.stop()
    try:
        await shows(page, "#notice", "The gateway does not answer", "The figures are from")
        assert await page.locator(".stale .model").count() == 5
    finally:
        fleet.gateway_process.start()
        wait_until(fleet.is_ready)
    await shows(page, "#link", "Live")


async def test_a_browser_without_a_key_that_manages_sees_none_of_the_fleets_figures(browser, fleet):
    page = await browser.new_page(http_credentials={"username": "", "password": INFER_KEY})
    await page.goto(f"http://127.0.0.1:{fleet.http_port}/ui")
    await page.locator(".model", has_text="broken").wait_for()
    assert not await page.locator(".problem, .figure").count() and "weights" not in await page.content()
    for path in ("/ui", "/v2/fleet/status"):
        assert 'Basic realm="inferfleet"' in fleet.get(path).headers.get_all("www-authenticate")


async def test_another_sites_form_cannot_use_the_key_that_the_browser_remembers(page, fleet):
    await shows(page, "#link", "Live")
    # It is left open: closing a page that is still navigating hangs.
    other = await page.context.new_page()
    target = f"http://127.0.0.1:{fleet.http_port}/v2/repository/index"
    await other.set_content(f'<form method="post" action="{target}"></form>')
    async with other.expect_response(target) as answered:
        await other.evaluate("document.forms[0].submit()")
    assert (await answered.value).status == 403
