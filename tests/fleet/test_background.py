"""The background lane on real brokers. A model is held until the order is settled, so no test is timed."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from support.callers import body_of, floats_in
from support.models import X_TO_Y, Puppet, python_model, write_model
from support.waiting import until, wait_until

ALONE = "max_batch_size: 1"
ENSEMBLE = """platform: "ensemble" max_batch_size: 1 ensemble_scheduling { step {
    model_name: "step" model_version: -1 input_map { key: "x" value: "x" } output_map { key: "y" value: "y" } } }"""
CALLER = """
    class TritonPythonModel:
        def execute(self, requests):
            (request,) = requests
            call = pb_utils.InferenceRequest(
                model_name="callee", requested_output_names=["y"], inputs=request.inputs(), request_id="outer"
            )
            return [pb_utils.InferenceResponse(call.exec().output_tensors())]
"""
POLICY = "default_queue_policy { max_queue_size: 2 default_timeout_microseconds: 60000000 }"
HASTY = "default_queue_policy { default_timeout_microseconds: 1000 }"
CONFIGS = dict.fromkeys(("plain", "step", "callee", "shared", "filled", "unused", "slow"), ALONE) | {
    "bounded": f"{ALONE} dynamic_batching {{ priority_levels: 2 default_priority_level: 2 {POLICY} }}",
    "hasty": f"{ALONE} dynamic_batching {{ {HASTY} }}",
}
BACKGROUND = {"Prefer": "background"}


@pytest.fixture(scope="module")
def fleet(shared_cluster):
    fleet = shared_cluster
    fleet.puppets = {name: Puppet(fleet.repository, name, config) for name, config in CONFIGS.items()}
    Puppet(fleet.repository, "asleep", ALONE), Puppet(fleet.repository, "absent", ALONE)
    write_model(fleet.repository, "ensemble", X_TO_Y + ENSEMBLE, {})
    python_model(fleet.repository, "caller", X_TO_Y + ALONE, CALLER)
    awake = (*CONFIGS, "ensemble", "caller")
    fleet.nats(), fleet.scheduler("--max-queue-bytes", 1 << 20), fleet.gateway()
    fleet.worker("--models", ",".join(awake)), fleet.worker("--models", "asleep", "--max-instances", 2)
    for model in awake:
        fleet.wait_for(model)
    return fleet


def named(name, value=1.0, **parameters):
    return {**body_of(value, **parameters), "id": name}


def json_of(name, **parameters):
    inputs = [{"name": "x", "datatype": "FP32", "shape": [1, 1], "data": [1]}]
    return {"id": name, "inputs": inputs, "parameters": parameters}


def signal_of(fleet, model):
    return next(queue for queue in fleet.get("/v2/fleet/queues").json["queues"] if queue["model"] == model)


def has_signals(fleet, model, **wanted):
    return wanted.items() <= signal_of(fleet, model).items()


async def hold(fleet, producer, model, lane=".background"):
    """Has the model run one request until the gate opens."""
    sent = await producer.send(model + lane, named("held", gate="gate"))
    await until(lambda: fleet.puppets[model].started)
    return sent


async def test_live_requests_pass_the_background_and_autoscalers_see_the_two_apart(fleet):
    puppet = fleet.puppets["plain"]
    async with fleet.producer() as producer:
        waiting = [await hold(fleet, producer, "plain")]
        waiting += [await producer.send("plain.v1.background", named(f"b{n}", n)) for n in range(30)]
        counts = {"background_depth": 30, "background_in_flight": 1, "wanted_instances": 1}
        await until(lambda: has_signals(fleet, "plain", depth=0, in_flight=0, oldest_age_seconds=0, **counts))
        assert signal_of(fleet, "plain")["arrivals_per_second"] == 0
        assert fleet.metric("inferfleet_queue_background_depth", "plain") == 30 and fleet.depth("plain") == 0
        live = await producer.send("plain", named("live"))
        await until(lambda: has_signals(fleet, "plain", depth=1, background_depth=30))
        await producer.cancel("plain", cancelled := waiting.pop())
        assert (await cancelled)["error"]["code"] == "CANCELLED"
        puppet.open("gate")
        assert [floats_in(await sent) for sent in (live, *waiting)] == [[2], [2], *[[n + 1] for n in range(29)]]
        assert puppet.started == ["held", "live", *[f"b{n}" for n in range(29)]]
        await until(lambda: has_signals(fleet, "plain", background_depth=0, background_in_flight=0))
        # A model that has had no background request has no consumer for one.
        consumers = await producer.connection.jetstream().consumers_info("inferfleet_unused")
        assert {consumer.name for consumer in consumers} == {"default", "v1"}


def test_queue_policies_neither_refuse_background_requests_nor_count_them(fleet):
    with ThreadPoolExecutor(12) as pool:
        calls = [pool.submit(fleet.infer, "bounded", json_of("held", gate="gate"), BACKGROUND)]
        wait_until(lambda: fleet.puppets["bounded"].started)
        calls += [pool.submit(fleet.infer, "bounded", json_of("b", priority=1), BACKGROUND) for _ in range(8)]
        wait_until(lambda: has_signals(fleet, "bounded", background_depth=8))
        calls += [pool.submit(fleet.infer, "bounded", json_of("live")) for _ in range(2)]
        wait_until(lambda: has_signals(fleet, "bounded", depth=2))
        fleet.puppets["bounded"].open("gate")
        assert [call.result().status for call in calls] == [200] * 11
    assert fleet.puppets["bounded"].started.index("live") == 1
    assert fleet.infer("hasty", json_of("b"), BACKGROUND).status == 200


@pytest.mark.parametrize(("parent", "child"), [("ensemble", "step"), ("caller", "callee")])
async def test_steps_and_nested_calls_stay_in_the_background(fleet, parent, child):
    async with fleet.producer() as producer:
        held = await hold(fleet, producer, child, lane="")
        outer = await producer.send(f"{parent}.background", named("outer"))
        await until(lambda: has_signals(fleet, child, depth=0, background_depth=1))
        live = await producer.send(child, named("live"))
        await until(lambda: has_signals(fleet, child, depth=1))
        fleet.puppets[child].open("gate")
        assert [floats_in(await sent) for sent in (held, outer, live)] == [[2]] * 3
    assert fleet.puppets[child].started == ["held", "live", "outer"]


async def test_tenants_share_the_background_fairly(fleet):
    async with fleet.producer() as producer:
        sent = [await hold(fleet, producer, "shared")]
        for tenant in ["ann"] * 20 + ["ben"]:
            sent.append(await producer.send("shared.background", {**named(tenant), "tenant": tenant}))
        await producer.until_held_ahead("shared", "background_ahead")
        fleet.puppets["shared"].open("gate")
        assert [floats_in(await one) for one in sent] == [[2]] * 22
    assert fleet.puppets["shared"].started.index("ben") <= 4


async def test_the_background_leaves_half_of_a_queue_for_live_requests(fleet):
    large = body_of(width=4400)
    async with fleet.producer() as producer:
        sent = [await hold(fleet, producer, "filled")]
        sent += [await producer.send("filled.background", large) for _ in range(20)]
        assert "rest is kept for live ones" in (await sent[-1])["error"]["message"]
        await until(lambda: signal_of(fleet, "filled")["background_depth"] <= 14)
        live = [await producer.send("filled", large) for _ in range(10)]
        fleet.puppets["filled"].open("gate")
        assert all(["outputs" in await one for one in (*live, *sent[:12])])


async def test_a_request_with_days_left_that_outlasts_the_acknowledgement_wait_runs_once(fleet):
    async with fleet.producer() as producer:
        slow = await producer.send("slow.background", named("slow", sleep=4, timeout=7 * 86_400 * 10**6))
        # It wakes a model from zero, too.
        assert has_signals(fleet, "asleep", instances=0, wanted_instances=0)
        assert floats_in(await producer.ask("asleep.background", named("first"))) == [2]
        assert floats_in(await slow) == floats_in(await producer.ask("slow", named("next"))) == [2]
    assert fleet.puppets["slow"].started == ["slow", "next"]


async def test_stored_jobs_ask_for_a_worker_and_wake_its_model(fleet):
    jobs = [fleet.infer("absent", json_of(f"j{n}"), {"Prefer": "respond-async"}).json["id"] for n in range(3)]
    assert has_signals(fleet, "absent", depth=0, background_depth=3, instances=0, wanted_instances=1)
    assert fleet.metric("inferfleet_queue_wanted_instances", "absent") == 1
    fleet.worker("--models", "absent", "--max-instances", 1)
    await until(lambda: all(fleet.get(f"/v2/jobs/{job}").json["status"] == "succeeded" for job in jobs))
    await until(lambda: has_signals(fleet, "absent", background_depth=0, wanted_instances=0))
