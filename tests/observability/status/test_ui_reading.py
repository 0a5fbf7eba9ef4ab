"""Whether the page can be read and used: on a phone, by keyboard, in both themes, and when its figures are old.

The summary is the real fleet's, grown to 30 models, and each test says when the page gets it.
"""

import asyncio
import copy
from pathlib import Path

import pytest
import pytest_asyncio

from support.observability.browser import chromium
from support.waiting import PATIENCE, wait_until

from .fleet import HOSTILE, MANAGE_KEY, model_in, send_slow_request, start_sequence, status

pytestmark = pytest.mark.asyncio(loop_scope="module")

MEASURES = Path(__file__).with_name("measures.js").read_text()
LONG = "a_name_with_no_place_to_break_" * 3
BUSY = [f"a{index:02}" for index in range(25)]


class Screen:
    """A page whose clock stands still, and whose requests for the summary wait for `answer`."""

    def __init__(self, page):
        self.page, self.asked = page, asyncio.Queue()

    async def answer(self, summary=None, **response):
        """With nothing, the connection fails. Returns once the page has dealt with it."""
        if self.asked.empty():
            await self.page.clock.run_for(2000)
        route = await asyncio.wait_for(self.asked.get(), PATIENCE)
        pauses = await self.page.evaluate("pauses")
        response = {"json": summary} if summary else response
        await (route.fulfill(**response) if response else route.abort())
        await self.until(f"pauses > {pauses}")

    async def until(self, condition):
        async with asyncio.timeout(PATIENCE):
            while not await self.page.evaluate(condition):
                await asyncio.sleep(0.01)

    async def measure(self):
        return await self.page.evaluate(MEASURES)

    async def text(self, selector):
        return await self.page.locator(selector).inner_text()

    async def open_everything(self):
        await self.page.evaluate("document.querySelectorAll('details').forEach(one => one.open = true)")

    async def select(self, selector):
        await self.page.locator(selector).first.evaluate("one => getSelection().selectAllChildren(one)")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def context():
    async with chromium() as browser:
        context = await browser.new_context(http_credentials={"username": "", "password": MANAGE_KEY}, has_touch=True)
        await context.clock.install(time=0)
        await context.clock.pause_at(3600)
        yield context


@pytest_asyncio.fixture(loop_scope="module")
async def screen(context, fleet):
    page, complaints = await context.new_page(), []
    screen = Screen(page)
    page.on("pageerror", complaints.append)
    page.on("console", lambda message: "Failed to load resource" in message.text or complaints.append(message.text))
    await page.route("**/v2/fleet/status", screen.asked.put)
    await page.goto(f"http://127.0.0.1:{fleet.http_port}/ui")
    await page.evaluate("""() => {
        const original = setTimeout;
        window.pauses = 0;
        window.setTimeout = (call, ms, ...rest) => { pauses += ms === 2000; return original(call, ms, ...rest) };
    }""")
    yield screen
    await page.close()
    assert complaints == []


@pytest.fixture(scope="module")
def real(fleet):
    def with_figures():
        send_slow_request(fleet)
        summary = status(fleet)
        return "request" in model_in(summary, HOSTILE)["stages"] and summary

    start_sequence(fleet)
    return wait_until(with_figures)


@pytest.fixture
def crowd(real):
    """Thirty models. The busy ones come before the failed one by name."""
    summary = copy.deepcopy(real)
    summary["models"][:0] = [copy.deepcopy(model_in(real, HOSTILE)) | {"name": name} for name in BUSY]
    summary["problems"] = [one for one in summary["problems"] if one["models"] in (["broken"], ["uneven"])]
    return summary


@pytest.fixture
def everything(crowd):
    """Some of all that the page can show, with long names and large numbers."""
    busy = crowd["models"][0]
    states = ("READY", "ASLEEP", "LOADING", "DRAINING", "ABSENT", "TRIPPED", "FAILED")
    busy["instances"] = [busy["instances"][0] | {"name": LONG, "state": one, "kv_use": 0.95} for one in states * 4]
    busy |= {"name": LONG, "failures": 123456, "successes_per_second": 123456, "max_batch_size": 1024}
    busy["queue"] |= {"depth": 12345, "oldest_age_seconds": 0.123, "wanted_instances": 100}
    crowd["models"] = [
        busy,
        *(crowd["models"][1] | {"name": one, "state": one} for one in states),
        *crowd["models"][25:],
    ]
    problem = {"title": "requests fail", "reason": f"{LONG}\n" * 9, "failures": 123456}
    crowd["problems"] += [problem | {"severity": "error", "models": [one, LONG, *BUSY]} for one in states[:2]]
    crowd["problems"] += [problem | {"severity": "warning", "models": [one]} for one in states[2:4]]
    crowd["findings"] = [{"cause": "cpu_saturation", "model": LONG, "evidence": LONG, "remedy": f"Set `{LONG}`."}]
    crowd["slowest"].append(
        crowd["slowest"][0] | {"model": LONG, "id": LONG, "instance": LONG, "error": "DEADLINE_EXCEEDED"}
    )
    work = {"model": LONG, "tenant": LONG, "created_at": 0, "started_at": 0, "waiting": 123456, "running": 1}
    progress = {"id": "batch_" + "0" * 28, "status": "cancelling", "total": 50000, "completed": 12345, "failed": 12345}
    job = work | {"id": "0" * 32, "status": "running"}
    crowd["jobs"] = {"counts": [work] * 11, "oldest": [job], "batches": [work | progress]}
    busy |= {"cold_starts": 12345, "evictions": 12345}
    crowd["namespace"], crowd["roles"]["scheduler"] = LONG, 0
    return crowd


@pytest.mark.parametrize(("width", "height"), [(1360, 768), (320, 568)])
async def test_among_thirty_models_the_failed_model_and_instance_are_on_the_first_screen(screen, crowd, width, height):
    await screen.page.set_viewport_size({"width": width, "height": height})
    await screen.answer(crowd)
    assert await screen.page.locator(".model").count() == 30
    for words in (("Failed to load", "broken", "<b>none</b>"), ("instances down", "uneven", "no room for the weights")):
        problem = screen.page.locator(".problem", has_text=words[1])
        text, box = await problem.inner_text(), await problem.bounding_box()
        assert all(word in text for word in words) and box["y"] + box["height"] <= height
    assert (await screen.page.locator(".model h3").all_inner_texts())[:3] == ["broken", "uneven", "a00"]
    assert await screen.page.title() == "2 problems · inferfleet"


@pytest.mark.parametrize("scheme", ["light", "dark"])
async def test_all_text_has_contrast_in_every_state_and_only_current_figures_have_colour(screen, everything, scheme):
    async def check(label, is_current):
        found = await screen.measure()
        assert (await screen.text("#link"), found["faint"], found["coloured"] > 0) == (label, [], is_current)
        assert found["texts"] > 200
        assert await screen.page.locator("#notice", has_text="The figures are from").is_visible() != is_current

    await screen.page.emulate_media(color_scheme=scheme)
    await screen.answer(everything | {"problems": [], "findings": []})
    assert "Nothing is failing" in await screen.text("#problems")
    await check("Live", True)
    await screen.answer(everything)
    await screen.open_everything()
    await check("Live", True)
    await screen.answer()
    await check("Gateway away", False)
    await screen.answer(status=503, json={"error": "NATS does not answer"})
    await check("Fleet away", False)
    await screen.answer(everything)
    await screen.select(".id")
    await screen.answer(everything)
    await check("Paused", False)
    # The page asks, and gets no answer.
    await screen.page.clock.run_for(7000)
    await check("Out of date", False)


async def test_nothing_is_cut_off_or_only_in_a_tooltip_at_any_width(screen, everything):
    await screen.answer(everything)
    await screen.answer(status=503, json={"error": LONG})
    await screen.open_everything()
    for width in (320, 390, 721, 1151, 1360):
        await screen.page.set_viewport_size({"width": width, "height": 800})
        found = await screen.measure()
        assert [found[name] for name in ("overflow", "cutOff", "onlyOnHover", "smallTargets")] == [0, [], [], []], width


async def test_a_tap_shows_what_the_squares_and_columns_stand_for(screen, crowd):
    await screen.page.set_viewport_size({"width": 390, "height": 800})
    model = model_in(crowd, "a00")
    model["batch_sizes"], crowd["slowest"][0]["stages"]["queue"] = {"1": 7, "8": 1200}, 0.042
    await screen.answer(crowd)
    facts = (f"{model['instances'][0]['name']} ready", "Batches of 1: 7; of 5 to 8: 1,200")
    assert not any([fact in await screen.text("[data-key=a00]") for fact in facts])
    await screen.page.tap("[data-key=a00] summary")
    assert all([fact in await screen.text("[data-key=a00]") for fact in facts])
    assert "Queue 42 ms" in await screen.text("#slowest")


async def test_the_keyboard_opens_everything(screen, everything):
    await screen.answer(everything)
    assert await screen.page.locator(".problem:visible").count() == 5
    for _ in range(await screen.page.locator("main :is(summary, input, .try, .cancel:enabled)").count()):
        await screen.page.keyboard.press("Tab")
        assert await screen.page.evaluate("getComputedStyle(document.activeElement).outlineStyle") == "solid"
        if not await screen.page.locator(".try:focus").count():
            await screen.page.keyboard.press("Enter")
    assert await screen.page.locator("details:not([open]), .problem:not(:visible)").count() == 0


async def test_focus_and_opened_details_stay_with_their_model_as_it_moves_and_changes(screen, crowd):
    await screen.answer(crowd)
    await screen.page.press("[data-key=a10] summary", "Enter")
    model, worst = model_in(crowd, "a10"), crowd["problems"][0] | {"models": ["a10"]}
    for problems, successes, place in (([worst], 9, 0), ([], 0, 25), ([], 9, 10)):
        model["successes"], model["instances"][0]["name"] = successes, f"at {place}"
        await screen.answer(crowd | {"problems": problems, "models": crowd["models"][:26]})
        assert (await screen.page.locator(".model h3").all_inner_texts()).index("a10") == place
        assert await screen.page.locator("[data-key=a10] [open] > summary:focus").count() == 1
        assert f"at {place} ready" in await screen.text("[open]")


async def test_a_page_that_has_followed_changes_equals_one_that_was_just_opened(screen, everything, real):
    await screen.answer(real)
    # The chart of depth has the page's own history.
    drawn = "[...document.querySelectorAll('#problems, #findings, #slowest, .about')].map(one => one.outerHTML)"
    fresh = await screen.page.evaluate(drawn)
    await screen.answer(everything)
    assert await screen.page.evaluate(drawn) != fresh
    await screen.answer(real)
    assert await screen.page.evaluate(drawn) == fresh


async def test_selected_text_stays_and_the_page_catches_up_as_soon_as_it_is_let_go(screen, crowd):
    crowd["slowest"][0]["id"] = "to be copied"
    await screen.answer(crowd)
    await screen.select(".id")
    top = await screen.page.locator("main").bounding_box()
    await screen.answer(crowd | {"slowest": []})
    assert await screen.page.evaluate("String(getSelection())") == "to be copied"
    assert await screen.page.locator("main").bounding_box() == top
    await screen.page.evaluate("getSelection().removeAllRanges()")
    await screen.until("document.querySelector('#link').textContent === 'Live'")
    assert await screen.text("#slowest") == "No requests"


async def test_a_thousand_models_come_fifty_at_a_time_and_the_filter_finds_any(screen, crowd):
    crowd["models"][:0] = [crowd["models"][0] | {"name": f"m{index:03}"} for index in range(970)]
    await screen.answer(crowd)
    names = screen.page.locator(".model h3")
    assert (await names.count(), await names.first.inner_text()) == (50, "broken")
    await screen.page.press("#more", "Enter")
    assert (await names.count(), await screen.text("#more")) == (100, "Show more (900 left)")
    assert await screen.text(".model:focus-within h3") == "m048"
    await screen.page.fill("#filter", "m969")
    assert await names.all_inner_texts() == ["m969"] and await screen.page.locator("#more").is_hidden()


async def test_among_a_thousand_models_the_sleeping_ones_are_summed_up_until_they_are_asked_for(screen, crowd):
    asleep = model_in(crowd, "uneven") | {"is_asleep": True, "instances": [], "footprint": {"host": 40 << 20}}
    crowd["models"][:0] = [asleep | {"name": f"_{index:03}"} for index in range(970)]
    await screen.answer(crowd)
    names = screen.page.locator(".model h3")
    assert await names.count() == 30 and "970 other models asleep" in await screen.text("#rest")
    await screen.page.fill("#filter", "_969")
    assert "40 MiB when loaded" in await screen.text(".model")
    await screen.page.fill("#filter", "")
    await screen.page.press("#all", "Enter")
    assert await names.count() == 1000 and await screen.page.locator("#rest").is_hidden()
