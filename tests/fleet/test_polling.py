"""Poll mode: models change under load, on two workers, and no request fails."""

import asyncio
import os
import shutil
import signal

import psutil
import pytest

from support.callers import body_of, floats_in
from support.models import X_TO_Y, onnx_model
from support.pipelines import chain, ensemble
from support.releases import CONFIG, Releases, traffic
from support.sequences import PATIENT, cause
from support.waiting import until, wait_until

REJECTED = "a change failed to load, so the model stays as it was"
STATE = 'state { input_name: "before" output_name: "after" data_type: TYPE_INT32 dims: [ 1 ] }'


@pytest.fixture(scope="module")
def running(shared_cluster):
    fleet = shared_cluster
    fleet.second_repository = fleet.folder / "more"
    fleet.second_repository.mkdir()
    second = ("--model-repository", fleet.second_repository)
    fleet.nats(), fleet.redis(), fleet.gateway()
    fleet.planner = fleet.scheduler("--model-control-mode", "poll", "--repository-poll-secs", 0.2, *second)
    fleet.staff = [fleet.worker(*second), fleet.worker("--models", "busy", *second)]
    wait_until(fleet.is_ready)
    return fleet


@pytest.fixture
def fleet(running):
    yield running
    for folder in (*running.repository.iterdir(), *running.second_repository.iterdir()):
        shutil.rmtree(folder)
    wait_until(lambda: running.index() == [])


def complaints(fleet, model):
    return [event["reason"] for event in fleet.planner.events(REJECTED) if event["model"] == model.name]


async def test_no_request_fails_through_new_versions_configs_and_files_good_or_broken(fleet):
    model = Releases(fleet, "busy").publish(1, 10)
    fleet.wait_for("busy", 2)
    async with traffic(model) as load:
        model.publish(2, 20, on_load="self.wait('warm')")
        await until(lambda: model.is_at("warm") and model.entries.get("2") == ("LOADING", ""))
        assert model.entries["1"] == ("READY", "") and model.release == 10 and model.ask(2).status in (400, 404)
        model.open("warm")
        await load.reaches(20)
        await until(lambda: model.entries == {"1": ("UNAVAILABLE", "unloaded"), "2": ("READY", "")})

        model.write("3/model.py", model.source(30)[:-200] + "(")
        await until(lambda: "SyntaxError" in model.entries.get("3", ("", ""))[1] and complaints(fleet, model))
        assert model.entries["2"] == ("READY", "") and model.entries["3"][0] == "UNAVAILABLE"
        shutil.rmtree(model.folder / "3")
        model.configure(CONFIG + "max_batch_sighs: 3")
        await until(lambda: "max_batch_sighs" in model.entries["2"][1])
        assert model.entries["2"][0] == "READY" and "3" not in model.entries

        # The new window needs the queue's consumers to be made again.
        model.configure(X_TO_Y + "max_batch_size: 2 dynamic_batching { max_queue_delay_microseconds: 500 }")
        model.publish(2, 21)
        await load.reaches(21)
        assert fleet.get("/v2/models/busy/config").json["max_batch_size"] == 2
    assert all(set(seen) == {10, 20, 21} for seen in load.releases.values())
    assert [("SyntaxError" in reason, "sighs" in reason) for reason in complaints(fleet, model)] == [(1, 0), (0, 1)]
    await until(lambda: [len(worker.instances()) for worker in fleet.staff] == [1, 1])


def test_a_version_that_has_not_changed_keeps_its_instances_as_others_come_and_go(fleet):
    model = Releases(fleet, "all", CONFIG + "version_policy { all {} }", fleet.second_repository).publish(1, 10)
    wait_until(lambda: model.release)
    first = model.answer()
    for litter in (".model.py.swp", "model.py~", "__pycache__/model.pyc"):
        (model.folder / "1" / litter).parent.mkdir(exist_ok=True)
        (model.folder / "1" / litter).touch()
    model.publish(2, 20)
    wait_until(lambda: [model.release for _ in range(10)] == [20] * 10)
    assert model.answer(1) == first
    shutil.rmtree(model.folder / "2")
    wait_until(lambda: model.release == 10)
    assert model.answer() == first


async def test_a_pinned_version_that_goes_finishes_its_running_request_and_answers_the_queued(fleet):
    model = Releases(fleet, "pinned", X_TO_Y + "max_batch_size: 1").publish(1, 10)
    await until(lambda: model.release)
    async with fleet.producer() as producer:
        running = await producer.send("pinned.v1", body_of(gate="go"))
        await until(lambda: model.is_at("go"))
        queued, unpinned = await producer.send("pinned.v1", body_of()), await producer.send("pinned", body_of())
        model.publish(2, 20)
        assert floats_in(await unpinned)[0] == 20
        assert cause(await queued) == "NOT_FOUND: Request for unknown model: 'pinned' version 1 is not found"
        assert model.entries["1"][0] == "UNLOADING" and not running.has_answer
        model.open("go")
        assert floats_in(await running)[0] == 10
        streams = producer.connection.jetstream()
        while {info.name for info in await streams.consumers_info("inferfleet_pinned")} != {"default", "v2"}:
            await asyncio.sleep(0.05)
        assert await producer.stored("pinned") == 0


def test_a_step_that_would_break_its_ensemble_waits_until_the_ensemble_changes_too(fleet):
    def publish(version, output):
        graph = f"g (float[N, M] x) => (float[N, M] {output}) {{ {output} = Neg(x) }}"
        draft = onnx_model(fleet.folder, "draft", graph) / "1"
        draft.rename(fleet.repository / "step" / str(version))

    def entries(model):
        return {entry.get("version"): entry for entry in fleet.index() if entry["name"] == model}

    def reason(model, version):
        return entries(model).get(version, {}).get("reason", "")

    (fleet.repository / "step").mkdir()
    (fleet.repository / "step/config.pbtxt").write_text("max_batch_size: 4")
    publish(1, "y")
    ensemble(fleet.repository, "over", chain("step"), max_batch_size=8)
    wait_until(lambda: "the max_batch_size of 'step' is 4" in reason("over", "1"))
    (fleet.repository / "step/config.pbtxt").write_text("max_batch_size: 8")
    wait_until(lambda: fleet.is_ready("over"))

    publish(2, "renamed")
    wait_until(lambda: "it would break the ensemble 'over'" in reason("step", "2"))
    assert "has no output 'y'" in reason("step", "2") and floats_in(fleet.infer("over", body_of(2.0)).json) == [-2]
    ensemble(fleet.repository, "over", [("step", {"x": "x"}, {"renamed": "y"})], max_batch_size=8)
    wait_until(lambda: entries("step").get("2", {}).get("state") == "READY" and reason("step", "1") == "unloaded")
    wait_until(lambda: fleet.infer("over", body_of(2.0)).status == 200)


def test_a_name_in_two_repositories_is_that_models_error_until_one_goes(fleet):
    model = Releases(fleet, "twice").publish(1, 10)
    twin = Releases(fleet, "twice", repository=fleet.second_repository).publish(1, 20)
    wait_until(lambda: any("two or more repositories" in reason for _, reason in model.entries.values()))
    model.folder.rename(fleet.folder / "moved-away")
    wait_until(lambda: twin.release == 20)
    assert "not allowed if polling is enabled" in model.control("load").json["error"]


def test_an_instance_that_restarts_after_its_files_were_overwritten_recovers_with_the_next_good_change(fleet):
    model = Releases(fleet, "overwritten").publish(1, 10)
    wait_until(lambda: model.release)
    model.publish(1, 11, on_load="raise ValueError('bad weights')")
    wait_until(lambda: "bad weights" in model.entries["1"][1])
    os.kill(model.answer()[2], signal.SIGKILL)
    wait_until(lambda: model.entries["1"][0] == "UNAVAILABLE")
    wait_until(lambda: "replaced by ones that failed to load" in model.ask().json["error"])
    model.publish(1, 12)
    wait_until(lambda: model.release == 12)


@pytest.mark.parametrize(
    ("version", "state", "policy"),
    [(2, "", ""), (1, STATE, ""), (2, STATE, "version_policy { all {} }")],
    ids=["next", "same", "kept"],
)
def test_live_sequences_stay_where_they_began_and_new_ones_start_on_the_new(fleet, version, state, policy):
    config = f"{X_TO_Y} max_batch_size: 4 sequence_batching {{ {PATIENT} oldest {{}} {state} }} {policy}"
    model = Releases(fleet, f"talk-{version}-{len(policy)}", config).publish(1, 10)
    wait_until(lambda: fleet.is_ready(model.name))
    old = model.answer(sequence_id=1, sequence_start=True)[2]
    assert model.answer(sequence_id=2, sequence_start=True) == (10, 1, old)
    assert model.answer(1, sequence_id=3, sequence_start=True) == (10, 1, old)
    model.publish(version, 20)
    steps = 1

    def has_switched():
        nonlocal steps
        steps += 1
        assert model.answer(sequence_id=1) == (10, steps, old)
        return model.answer(sequence_id=100 + steps, sequence_start=True, sequence_end=True)[0] == 20

    wait_until(has_switched, 90)
    assert has_switched()
    assert model.answer(sequence_id=2, sequence_start=True)[:2] == (20, 1)
    assert model.answer(sequence_id=2, sequence_end=True)[:2] == (20, 2)
    if version == 2 and not policy:
        assert "version 1 is not found" in model.ask(1, sequence_id=4, sequence_start=True).json["error"]
    assert model.answer(1, sequence_id=3, sequence_end=True) == (10, 2, old)
    assert model.answer(sequence_id=1, sequence_end=True) == (10, steps + 1, old)
    wait_until(lambda: psutil.pid_exists(old) == bool(policy))
