"""Usage, and what each key sees of it, through two gateways and real brokers."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import msgpack
import pytest

from inferfleet.runtime.nats import jetstream
from inferfleet.runtime.nats.bus import Bus
from inferfleet.runtime.settings import Settings
from inferfleet.runtime.telemetry.history_reading import read_history
from inferfleet.runtime.telemetry.recorder import QUEUED_BY
from support.callers import body_of
from support.models import X_TO_Y, Puppet, python_model, write_model
from support.observability.browser import chromium
from support.ports import free_port
from support.processes import INFERFLEET
from support.waiting import PATIENCE, until, wait_until

# A name is text wherever it goes.
BEN = "<b>ben</b>.*.>"
KEYS = f"""infer key-ann tenant=ann
infer key-ben tenant={BEN}
infer key-cat tenant=cat models=counted
manage key-boss tenant=boss
"""
# A batch is 4 rows, however long they take to come.
FULL_BATCHES = "max_batch_size: 4 dynamic_batching { max_queue_delay_microseconds: 60000000 }"
ENSEMBLE = """platform: "ensemble" max_batch_size: 8 ensemble_scheduling { step {
    model_name: "step" input_map { key: "x" value: "x" } output_map { key: "y" value: "y" } } }"""
RELAY = """
    class TritonPythonModel:
        def execute(self, requests):
            answer = pb_utils.InferenceRequest("", 0, requests[0].inputs(), ["y"], "step").exec()
            return [pb_utils.InferenceResponse(answer.output_tensors()) for _ in requests]
"""


def bearer(name):
    return {"authorization": f"Bearer key-{name}"}


@pytest.fixture(scope="module")
def fleet(shared_cluster):
    fleet = shared_cluster
    for name in ("counted", "step"):
        Puppet(fleet.repository, name)
    Puppet(fleet.repository, "joined", FULL_BATCHES)
    fleet.gated = Puppet(fleet.repository, "gated", "max_batch_size: 1")
    write_model(fleet.repository, "ensemble", X_TO_Y + ENSEMBLE, {})
    python_model(fleet.repository, "relay", X_TO_Y + FULL_BATCHES.replace("4", "2"), RELAY)
    (keys := fleet.folder / "keys").write_text(KEYS)
    fleet.other_port, flags = free_port(), ("--api-keys", keys)
    fleet.broker = fleet.nats()
    fleet.roles = [
        fleet.scheduler(),
        fleet.worker(),
        fleet.gateway(*flags, "--grpc-port", fleet.grpc_port),
        fleet.role("gateway", "--http-port", fleet.other_port, "--metrics-port", 0, *flags),
    ]
    wait_for_gateways(fleet)
    return fleet


def wait_for_gateways(fleet):
    def is_ready(port):
        try:
            return fleet.request("GET", "/v2/health/ready", port=port).status == 200
        except OSError:
            return False

    wait_until(lambda: is_ready(fleet.http_port) and is_ready(fleet.other_port), 120)


def ask(fleet, name, path, port=None):
    return fleet.request("GET", path, headers=bearer(name), port=port)


def usage(fleet, name="boss", query="", port=None):
    response = ask(fleet, name, f"/v2/fleet/usage?{query}", port)
    assert response.status == 200, response.json
    return {(entry["tenant"], entry["model"]): entry for entry in response.json["usage"]}


def wait_for_counts(fleet, model, wanted):
    """Waits until each tenant has these requests and failures, and returns their entries."""

    def look():
        found = {tenant: entry for (tenant, _), entry in usage(fleet, query=f"model={model}").items()}
        return {tenant: (entry["requests"], entry["failures"]) for tenant, entry in found.items()} == wanted and found

    return wait_until(look)


def together(fleet, model, **bodies):
    with ThreadPoolExecutor(len(bodies)) as pool:
        return list(pool.map(lambda name: fleet.infer(model, bodies[name], bearer(name)).status, bodies))


@pytest.fixture(scope="module")
def traffic(fleet):
    """Through both gateways. Of ann's, a gateway refuses one, and the model fails another."""
    for number in range(3):
        port = (fleet.http_port, fleet.other_port)[number % 2]
        assert fleet.infer("counted", body_of(rows=2) | {"id": f"of-ann-{number}"}, bearer("ann"), port).status == 200
    assert fleet.infer("counted", {"inputs": []}, bearer("ann"), fleet.other_port).status == 400
    assert fleet.infer("counted", body_of(**{"raise": "no"}), bearer("ann")).status == 500
    assert fleet.infer("counted", body_of() | {"id": "of-ben"}, bearer("ben")).status == 200
    return wait_for_counts(fleet, "counted", {"ann": (5, 2), BEN: (1, 0)})


@pytest.fixture
async def bus(fleet):
    await (bus := Bus(Settings(fleet.nats_url), "test")).connect()
    yield bus
    await bus.close()


def test_a_tenant_sees_its_own_usage_and_a_manager_everyones(fleet, traffic):
    assert usage(fleet, "ann", "model=counted", fleet.other_port) == {("ann", "counted"): traffic["ann"]}
    assert {tenant for tenant, _ in usage(fleet, "ben")} == {BEN} and not usage(fleet, "cat")
    assert {tenant for tenant, _ in usage(fleet, query="tenant=ann")} == {"ann"}
    assert traffic["ann"]["model_seconds"] > 0
    assert not usage(fleet, query="first_day=2999-01-01")
    refused = [("ann", "tenant=boss"), ("ann", "tenant="), ("cat", "model=step"), ("nobody", ""), ("ann", "since=1")]
    assert [ask(fleet, name, f"/v2/fleet/usage?{query}").status for name, query in refused] == [403, 403, 403, 401, 400]


async def test_a_batchs_time_is_split_by_rows_and_announced(fleet, bus):
    heard = []
    await bus.subscribe(bus.names.internal("served", "joined"), lambda news: heard.append(msgpack.unpackb(news.data)))
    await bus.flush()
    assert together(fleet, "joined", ann=body_of(rows=3), ben=body_of()) == [200, 200]
    found = wait_for_counts(fleet, "joined", {"ann": (1, 0), BEN: (1, 0)})
    assert found["ann"]["model_seconds"] == pytest.approx(3 * found[BEN]["model_seconds"], abs=3e-6)
    await until(lambda: heard)
    assert heard == [[1, {name: [pytest.approx(found[name]["model_seconds"], abs=1e-6), 1] for name in found}]]


def test_steps_count_under_their_models_and_shared_calls_under_one_name(fleet):
    assert fleet.infer("ensemble", body_of(), bearer("ann")).status == 200
    for _ in range(2):
        assert together(fleet, "relay", ann=body_of(), ben=body_of()) == [200, 200]
    assert wait_for_counts(fleet, "ensemble", {"ann": (1, 0)})["ann"]["model_seconds"] == 0
    assert wait_for_counts(fleet, "step", {"ann": (1, 0), "shared calls": (2, 0)})["ann"]["model_seconds"] > 0


async def test_the_leader_records_whose_requests_wait_and_counts_those_that_it_ends(fleet, bus):
    async def is_recorded():
        return any(QUEUED_BY + "ann" in gauges for gauges in (await read_history(bus, 10)).models["gated"].gauges)

    async with fleet.producer() as producer:
        held = await producer.send("gated", body_of(gate="go") | {"tenant": "boss"})
        await until(lambda: fleet.gated.started)
        sent = [await producer.send("gated", body_of() | {"tenant": "ann"}) for _ in range(20)]
        async with asyncio.timeout(PATIENCE):
            while not await is_recorded():
                await asyncio.sleep(0.2)
        for one in sent:
            await producer.cancel("gated", one)
        await asyncio.gather(*sent)
        fleet.gated.open("go")
        await held
    wait_for_counts(fleet, "gated", {"ann": (20, 20), "boss": (1, 0)})


def test_a_tenants_statistics_are_its_own_over_http_and_grpc(fleet, traffic):
    def figures(stats):
        times = stats["inference_stats"]
        counts = [times[name].get("count", 0) for name in ("success", "fail", "queue", "compute_infer")]
        return [int(count) for count in (stats["inference_count"], stats["execution_count"], *counts)]

    with fleet.triton_client() as over_http, fleet.grpc_client() as over_grpc:
        for name, wanted in (("ann", [6, 3, 3, 2, 3, 3]), ("ben", [1, 1, 1, 0, 1, 1])):
            (first,) = over_http.get_inference_statistics("counted", headers=bearer(name))["model_stats"]
            (second,) = over_grpc.get_inference_statistics("counted", headers=bearer(name), as_json=True)["model_stats"]
            assert figures(first) == figures(second) == wanted
            assert first["last_inference"] and not first["batch_stats"]
            assert first["inference_stats"]["success"]["ns"] >= first["inference_stats"]["compute_infer"]["ns"] > 0
    (everyones,) = ask(fleet, "boss", "/v2/models/counted/stats").json["model_stats"]
    assert everyones["inference_count"] == 7 and everyones["batch_stats"]
    (unused,) = ask(fleet, "cat", "/v2/models/stats").json["model_stats"]
    assert figures(unused) == [0] * 6 and not unused["last_inference"]


def test_a_tenants_status_has_nothing_of_anothers(fleet, traffic):
    def once_it_has(name, text):
        return wait_until(lambda: text in json.dumps(found := ask(fleet, name, "/v2/fleet/status").json) and found)

    own = once_it_has("ben", "of-ben")
    assert own.keys() == {"tenant", "at", "seconds", "models", "usage", "slowest", "jobs"} and own["tenant"] == BEN
    assert "ann" not in json.dumps(own) and {request["batch_size"] for request in own["slowest"]} == {0}
    assert "ben" not in json.dumps(once_it_has("ann", "of-ann"))
    assert [model["name"] for model in ask(fleet, "cat", "/v2/fleet/status").json["models"]] == ["counted"]
    assert {"ann", BEN} <= {entry["tenant"] for entry in once_it_has("boss", "problems")["usage"]}
    assert not any({"ann", BEN} & set(sample.labels.values()) for sample in fleet.samples())


def test_status_shows_the_usage(fleet, traffic):
    command = fleet.run([*INFERFLEET, "status", "--nats-url", fleet.nats_url])
    assert command.popen.wait(PATIENCE) == 0
    rows = [line.split()[:4] for line in command.log.partition("Usage today")[2].splitlines()]
    assert ["ann", "counted", "5", "2"] in rows and [BEN, "counted", "1", "0"] in rows


async def test_the_page_shows_each_key_its_own_view(fleet, traffic):
    async with chromium() as browser:
        texts = {}
        for name in ("boss", "ben"):
            context = await browser.new_context(http_credentials={"username": "", "password": f"key-{name}"})
            page = await context.new_page()
            await page.goto(f"http://127.0.0.1:{fleet.http_port}/ui")
            await page.locator("#usage li").first.wait_for()
            texts[name] = await page.locator("body").inner_text()
        assert BEN in texts["boss"] and "5 requests" in texts["boss"]
        assert BEN in texts["ben"] and "ann" not in texts["ben"] and "5 requests" not in texts["ben"]
        await page.get_by_label("Try counted").click()
        await page.locator("#send").click()
        await page.locator("#answer", has_text="outputs").wait_for()


async def test_usage_outlives_every_process_and_an_idle_fleet_writes_none(fleet, traffic, bus):
    async def written():
        return (await jetstream.call(bus, f"STREAM.INFO.{bus.names.usage_stream}"))["state"]["last_seq"]

    # A role that is stopped stores what nobody has asked for yet.
    assert fleet.infer("counted", body_of(), bearer("boss")).status == 200
    fleet.roles[1].stop()
    before, last = usage(fleet), await written()
    assert before["boss", "counted"]["requests"] == 1
    assert usage(fleet) == before and await written() == last
    for process in (*fleet.roles, fleet.broker):
        process.kill()
    for process in (fleet.broker, *fleet.roles):
        process.start()
    wait_for_gateways(fleet)
    assert usage(fleet) == before
    assert fleet.infer("counted", body_of(), bearer("ann")).status == 200
    counts = {
        tenant: (own["requests"], own["failures"]) for (tenant, model), own in before.items() if model == "counted"
    }
    wait_for_counts(fleet, "counted", counts | {"ann": (6, 2)})
