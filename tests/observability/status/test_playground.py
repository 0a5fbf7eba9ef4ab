"""The playground of /ui, in a real browser, against a fleet that has a model of each kind."""

import asyncio
import json
import os
import re
import subprocess
from pathlib import Path

import pytest
import pytest_asyncio

from support.observability.browser import chromium
from support.ports import free_port
from support.processes import is_listening
from support.waiting import PATIENCE, until, wait_until

from .fleet import INFER_KEY, MANAGE_KEY
from .playground_models import ODD_NAME, write_models

pytestmark = pytest.mark.asyncio(loop_scope="module")

MEASURES = Path(__file__).with_name("measures.js").read_text()
ODD_TEXT = '<img src=x onerror=alert(1)></pre>\n it\'s "$HOME" `id` $(id) \\n \\ !! %s @file é😀'
ODD_FILE = '-it\'s "a";type=x, $(id).bin'


class Playground:
    def __init__(self, page, folder):
        self.page, self.folder = page, folder

    async def open(self, model):
        await self.page.get_by_role("button", name=f"Try {model}", exact=True).click()
        await self.page.locator("#send").wait_for()

    def field(self, name):
        return self.page.locator(f".field:has(bdi:text-is('{name}')) :is(input, textarea, select)")

    async def fill(self, **texts):
        for name, text in texts.items():
            await self.field(name).fill(str(text))

    async def choose_file(self, name, content):
        (self.folder / ODD_FILE).write_bytes(content)
        await self.field(name).set_input_files(self.folder / ODD_FILE)

    async def text(self, name):
        return await self.page.locator(f"#{name}").text_content()

    async def shows(self, name, text):
        await self.page.locator(f"#{name}", has_text=text).wait_for()

    async def send(self, status="200 OK", **texts):
        """Returns the answer as it is shown."""
        await self.fill(**texts)
        await self.page.click("#send")
        await self.page.locator("#stop").wait_for(state="hidden")
        assert (await self.text("call-status")).startswith(status), await self.text("call-error")
        return await self.text("answer")

    async def curl(self, key=INFER_KEY):
        """What a shell prints for the command that is shown."""
        (script := self.folder / "call.sh").write_text(await self.text("curl"))
        environment = {"PATH": os.environ["PATH"], "INFERFLEET_API_KEY": key}
        options = {"cwd": self.folder, "env": environment, "capture_output": True, "check": True, "timeout": PATIENCE}
        return (await asyncio.to_thread(subprocess.run, ["sh", script], **options)).stdout.decode()


@pytest.fixture(scope="module")
def fleet(shared_cluster):
    (keys := shared_cluster.folder / "keys").write_text(f"infer {INFER_KEY}\nmanage {MANAGE_KEY}\n")
    fleet, functions = shared_cluster, write_models(shared_cluster)
    fleet.nats(), fleet.redis(), fleet.scheduler(*functions), fleet.worker(*functions)
    fleet.gateway("--api-keys", keys, "--strict-readiness", "true")
    wait_until(fleet.is_ready, 120)
    return fleet


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    async with chromium() as browser:
        yield browser


@pytest_asyncio.fixture(loop_scope="module")
async def ui(browser, fleet, tmp_path):
    page, complaints = await browser.new_page(http_credentials={"username": "", "password": MANAGE_KEY}), []
    page.on("pageerror", complaints.append)
    page.on("dialog", complaints.append)
    page.on("console", lambda message: "Failed to load resource" in message.text or complaints.append(message.text))
    await page.goto(f"http://127.0.0.1:{fleet.http_port}/ui")
    yield Playground(page, tmp_path)
    assert await page.locator("#playground :is(img, script, b)").count() == 0
    await page.close()
    assert complaints == []


async def test_text_comes_back_as_text_with_its_stages_and_curl_makes_the_same_call(ui):
    await ui.open("repeat")
    assert await ui.send(text=ODD_TEXT) == ODD_TEXT == json.loads(await ui.curl())
    stages = ("Queue", "Input", "Model", "Output", "Round trip")
    assert re.fullmatch("".join(rf"{stage} [\d.]+ [µm]?s" for stage in stages), await ui.text("timing"))
    assert await ui.send("400", times=-1) == "" and await ui.text("call-error") == ODD_TEXT


async def test_a_long_answer_is_cut_and_a_long_body_still_fits_a_command(ui):
    await ui.open("repeat")
    assert await ui.send(text=(text := "it's %s " * 20_000)) == text[:20_000]
    assert "20,000 of 160,000" in await ui.text("cut") and json.loads(await ui.curl()) == text
    await ui.send(text="short")
    assert await ui.page.locator("#cut").is_hidden()


async def test_a_schemas_form_is_valid_as_it_opens_and_leaves_out_what_is_empty(ui):
    await ui.open("kinds")
    required = {"count": 0, "share": 0.5, "flag": False, "colour": "red", "pair": [0, "text"], "array": [0]}
    usual = {"maybe": None, "level": 2, "strict": True, "note": "usual", "tags": ["usual"]}
    assert json.loads(await ui.send()) == required | usual and "note" not in await ui.text("curl")
    await ui.field("flag").check()
    await ui.field("level").select_option("1")
    await ui.field("strict").select_option("false")
    answer = json.loads(await ui.send(count=2**63 - 1, share=".25", maybe="007", note="mine", tags="[]"))
    given = {"count": 2**63 - 1, "share": 0.25, "flag": True, "maybe": 7, "level": 1, "strict": False}
    assert answer == required | given | {"note": "mine", "tags": []} == json.loads(await ui.curl())
    await ui.send("Not sent", tags="[oops")
    assert (await ui.text("call-error")).startswith("tags: ")


async def test_a_function_that_takes_batches_gets_one_bare_item(ui):
    await ui.open("shout")
    assert await ui.send(input="quiet") == "QUIET"


@pytest.mark.parametrize("content", [b"", bytes(range(256)) * 1000], ids=["empty", "large"])
async def test_a_file_goes_as_base64_and_curl_reads_it_by_name(ui, content):
    await ui.open("measure")
    await ui.choose_file("image", content)
    answer = json.loads(await ui.send(label=ODD_TEXT))
    assert answer == [len(content), sum(content), ODD_TEXT] == json.loads(await ui.curl())


async def test_events_show_as_they_come_and_stop_or_closing_ends_the_models_work(ui, fleet):
    await ui.open("drip")
    for button in ("close", "stop"):
        await ui.fill(name=button)
        await ui.page.click("#send")
        await ui.shows("answer", "only a word")
        assert await ui.text("call-status") == "Streaming" and not (fleet.folder / button).exists()
        await ui.page.click(f"#{button}")
        await until((fleet.folder / button).exists)
        if button == "close":
            await ui.open("drip")
    assert await ui.text("call-status") == "Stopped" and "First event" in await ui.text("timing")
    await ui.field("fails").select_option("true")
    assert "only a word" in await ui.send("Broke off") and "ran dry" in await ui.text("call-error")


@pytest.mark.parametrize("is_chat", [False, True])
async def test_a_generator_gives_the_same_text_streamed_and_whole(ui, is_chat):
    await ui.open("writer")
    await ui.field("chat").set_checked(is_chat)
    streamed = await ui.send(prompt="Once upon", max_tokens=12, temperature=0)
    assert streamed and "end at the first" in await ui.text("timing") and (await ui.curl()).endswith("[DONE]\n\n")
    await ui.field("stream").uncheck()
    whole, (choice,) = await ui.send(), json.loads(await ui.curl())["choices"]
    assert whole == streamed == (choice["message"]["content"] if is_chat else choice["text"])
    await ui.send("400", prompt="long " * 200)
    assert (await ui.text("call-error")).startswith("the prompt has")


async def test_an_embedder_takes_a_text_on_each_line(ui):
    await ui.open("embedder")
    answer = json.loads(await ui.send(input="one\n\nthree\n"))
    assert [one["embedding"] for one in answer["data"]] == [[3, 0.5], [5, 0.5]]
    assert answer == json.loads(await ui.curl())


async def test_a_reranker_takes_a_query_and_documents(ui):
    await ui.open("reranker")
    results = json.loads(await ui.send(query="a", documents="xyz\nbanana\ncat", top_n=2))["results"]
    assert [one["index"] for one in results] == [1, 2] and results == json.loads(await ui.curl())["results"]
    await ui.send("400", documents=" ")
    assert "documents" in await ui.text("call-error") and '"message"' not in await ui.text("call-error")


async def test_a_transcriber_takes_a_file(ui):
    await ui.open("transcriber")
    await ui.choose_file("file", bytes(range(200)))
    assert json.loads(await ui.send())["text"] == "<b>200 bytes</b>" == json.loads(await ui.curl())["text"]
    await ui.field("response_format").select_option("srt")
    assert "00:00:01,500" in (answer := await ui.send()) and answer == await ui.curl()


async def test_tensors_take_their_shape_from_the_nesting_and_no_number_is_rounded(ui):
    await ui.open(ODD_NAME)
    assert await ui.text("tried") == ODD_NAME
    given = {"INT64": [[-(2**63)], [2**53 + 1]], "UINT64": [[2**64 - 1]], "FP32": [[float("inf"), 0.5]]}
    given["BYTES"] = [[ODD_TEXT, "NaN", "12"]]
    answer = json.loads(await ui.send(**{name: json.dumps(rows) for name, rows in given.items()}))
    assert {one["datatype"]: (one["shape"], one["data"]) for one in answer["outputs"]} == {
        name: ([len(rows), len(rows[0])], [value for row in rows for value in row]) for name, rows in given.items()
    }
    assert answer == json.loads(await ui.curl())
    await ui.send("Not sent", INT64="[[1], [2, 3]]")
    assert await ui.text("call-error") == "INT64: its lists differ in length"


async def test_a_sequence_goes_on_from_step_to_step(ui):
    await ui.open("tally")
    await ui.send(), await ui.send(x="[[2]]")
    await ui.field("sequence_start").uncheck()
    await ui.field("sequence_end").check()
    assert json.loads(await ui.send(x="[[3]]"))["outputs"][0]["data"] == [5]
    await ui.send("400")


async def test_a_decoupled_model_of_tensors_streams(ui):
    await ui.open("speller")
    shown = [json.loads(line) for line in (await ui.send(x="[1, 2, 3]")).splitlines()]
    assert [event["y"] for event in shown] == [1, 2, 3]
    assert shown == [json.loads(event) for event in (await ui.curl()).split("data: ")[1:]]


async def test_the_command_names_a_key_only_where_one_is_needed_and_never_holds_it(ui, fleet):
    await ui.open("shout")
    await ui.send(input="a")
    assert MANAGE_KEY not in await ui.page.content() and "not valid" in await ui.curl(key="wrong")
    gateway = fleet.role("gateway", "--http-port", port := free_port(), "--metrics-port", 0)
    await until(lambda: is_listening(port) and fleet.request("GET", "/v2/health/ready", port=port).status == 200)
    await ui.page.goto(f"http://127.0.0.1:{port}/ui")
    await ui.open("shout")
    await ui.send(input="a")
    assert "Authorization" not in await ui.text("curl") and await ui.curl(key="") == '"A"'
    gateway.kill()
    await ui.send("No answer")
    await ui.page.click("#close")
    await ui.page.get_by_role("button", name="Try shout").click()
    await ui.shows("call-error", "The form cannot be made")


async def test_it_works_under_a_proxys_prefix(ui, fleet):
    origin, asked = f"http://127.0.0.1:{fleet.http_port}", []

    async def strip_prefix(route):
        asked.append(route.request.url)
        await route.continue_(url=route.request.url.replace("/fleet/", "/", 1))

    await ui.page.goto("about:blank")
    await ui.page.route("**/*", strip_prefix)
    await ui.page.goto(f"{origin}/fleet/ui")
    await ui.open("shout")
    assert await ui.send(input="a") == "A" and f"{origin}/fleet/v2/models/shout/predict" in await ui.text("curl")
    assert all(url.startswith(f"{origin}/fleet/") for url in asked)


async def test_the_keyboard_is_enough_and_what_is_typed_outlasts_a_redrawing(ui):
    page, keyboard = ui.page, ui.page.keyboard
    await page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    await page.get_by_role("button", name="Try shout").press("Enter")
    await page.locator("textarea:focus").wait_for()
    await keyboard.type("typed")
    async with page.expect_response("**/v2/fleet/status") as refreshed:
        pass
    await (await refreshed.value).finished()
    await keyboard.press("Control+Enter")
    await ui.shows("call-status", "200")
    for key in ("Tab", "Tab", "Tab", "Enter"):
        await keyboard.press(key)
    await ui.shows("copy", "Copied")
    assert await ui.text("answer") == "TYPED"
    assert await page.evaluate("navigator.clipboard.readText()") == await ui.text("curl")
    await keyboard.press("Escape")
    assert await page.locator(":focus").get_attribute("aria-label") == "Try shout"


@pytest.mark.parametrize("scheme", ["light", "dark"])
async def test_on_a_phone_nothing_is_faint_cut_off_or_off_to_the_side(ui, scheme):
    await ui.page.set_viewport_size({"width": 360, "height": 640})
    await ui.page.emulate_media(color_scheme=scheme)
    for model, texts in ((ODD_NAME, {"BYTES": json.dumps([["x" * 300]])}), ("kinds", {})):
        await ui.open(model)
        await ui.send(**texts)
        found = await ui.page.evaluate(MEASURES)
        assert [found[name] for name in ("overflow", "faint", "cutOff", "smallTargets")] == [0, [], [], []]
        assert await ui.page.locator("#playground").evaluate("one => [one.offsetWidth, one.scrollWidth]") == [360, 360]
        await ui.page.click("#close")
