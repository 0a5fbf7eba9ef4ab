"""Sequences while instances, workers, schedulers and brokers die."""

import asyncio
import os
import shutil
import signal

import numpy as np
import pytest
import redis

from inferfleet.client import AsyncClient
from support.ports import free_port
from support.processes import is_listening
from support.sequences import PATIENT, STATE, Tally, cause, controls, output, step
from support.waiting import PATIENCE, until, wait_until

BATCHING = f"{PATIENT} oldest {{ max_candidate_sequences: 64 }}"
MODELS = {"saved": f"{BATCHING} {STATE}", "own": BATCHING}


def only(model):
    """Spares the fleet the other model's processes."""
    return pytest.mark.parametrize("models", [[model]], ids=[model])


@pytest.fixture
def models():
    return list(MODELS)


@pytest.fixture
def fleet(cluster, models):
    for model in models:
        setattr(cluster, model, Tally(cluster.repository, model, MODELS[model]))
    cluster.broker, cluster.store = cluster.nats(), cluster.redis()
    cluster.planner, cluster.staff = cluster.scheduler(), cluster.worker()
    cluster.gateway()
    for model in models:
        cluster.wait_for(model)
    return cluster


@pytest.fixture
async def producer(fleet):
    async with fleet.producer() as producer:
        yield producer


def second_worker(fleet):
    worker = fleet.worker()
    for folder in fleet.repository.iterdir():
        fleet.wait_for(folder.name, 2)
    return worker


async def start_both(producer, sequence_id=1):
    return [await producer.ask(model, step(sequence_id, 5, start=True)) for model in ("saved", "own")]


async def emptied(producer):
    """Waits until every step has been acknowledged."""
    async with asyncio.timeout(PATIENCE):
        while await producer.stored("own") or await producer.stored("saved"):
            await asyncio.sleep(0.01)


async def sums_of_both(producer, sequence_id=1):
    return [output(await producer.ask(model, step(sequence_id))) for model in ("saved", "own")]


@pytest.mark.parametrize("victim", ["instance", "worker"])
async def test_a_killed_owners_saved_sequences_go_on_and_the_others_are_lost(fleet, producer, victim):
    pids = [output(answer, "pid") for answer in await start_both(producer)]
    second_worker(fleet)
    saved, own = [await producer.send(model, step(1, 70, gate="go")) for model in ("saved", "own")]
    await until(lambda: fleet.saved.runs_of(70) and fleet.own.runs_of(70))
    for pid in pids if victim == "instance" else [fleet.staff.pid]:
        os.kill(pid, signal.SIGKILL)
    assert "sequence lost" in cause(await own)
    fleet.saved.open("go")
    assert output(await saved) == 75
    assert output(await producer.ask("saved", step(1))) == 76
    assert fleet.infer("own", step(1)).status == 400 and fleet.own.runs_of(70) == 1
    assert fleet.metric("inferfleet_sequences_moved_total", "saved") == 1
    assert fleet.metric("inferfleet_sequences_lost_total", "own") == 1


async def test_a_model_can_opt_out_of_saving_its_state(cluster):
    Tally(cluster.repository, "fast", f"{PATIENT} {STATE}", save_state="false")
    cluster.nats(), cluster.redis(), cluster.scheduler(), cluster.worker(), cluster.gateway()
    cluster.wait_for("fast")
    answers = [cluster.infer("fast", body).json for body in (step(1, 5, start=True), step(1, 2))]
    assert output(answers[1]) == 7
    with redis.Redis(port=cluster.redis_port) as store:
        assert store.hmget("inferfleet:sequences:fast:1:id:i1", "steps", "state") == [b"2", None]
    os.kill(output(answers[1], "pid"), signal.SIGKILL)
    assert "sequence lost" in cluster.infer("fast", step(1)).json["error"]


async def test_a_model_with_implicit_state_and_its_own_loses_a_sequence_rather_than_half_of_its_state(cluster):
    tally = Tally(cluster.repository, "both", f"{PATIENT} oldest {{}} {STATE}")
    cluster.nats(), cluster.redis(), cluster.scheduler(), cluster.gateway()
    worker = cluster.worker()
    cluster.wait_for("both")
    assert output(cluster.infer("both", step(1, 5, start=True)).json) == 5
    answer = cluster.infer("both", step(1, 2, remember=True)).json
    assert output(answer) == 7 and [e["variable"] for e in worker.events() if "variable" in e] == ["sums"]
    assert output(cluster.infer("both", step(1)).json) == 8
    os.kill(output(answer, "pid"), signal.SIGKILL)
    assert "sequence lost" in cluster.infer("both", step(1, 70)).json["error"] and tally.runs_of(70) == 0


async def test_a_draining_worker_passes_on_saved_sequences_and_finishes_the_others(fleet, producer):
    saved, own = await start_both(producer)
    second_worker(fleet)
    fleet.staff.popen.terminate()
    await until(lambda: fleet.metric("inferfleet_sequences_moved_total", "saved") == 1)
    moved, stayed = [await producer.ask(model, step(1)) for model in ("saved", "own")]
    assert (output(moved), output(stayed)) == (6, 6)
    assert output(moved, "pid") != output(saved, "pid") and output(stayed, "pid") == output(own, "pid")
    for i in (2, 3):
        assert output(await producer.ask("own", step(i, start=True)), "pid") != output(own, "pid")
    assert fleet.staff.popen.poll() is None
    assert output(await producer.ask("own", step(1, end=True))) == 7
    assert await asyncio.to_thread(fleet.staff.popen.wait, 20) == 0


@only("saved")
async def test_a_frozen_owner_is_replaced_and_changes_nothing_when_it_wakes(fleet, producer):
    pid = output(await producer.ask("saved", step(1, 5, start=True)), "pid")
    second_worker(fleet)
    for frozen in (pid, fleet.staff.pid):
        os.kill(frozen, signal.SIGSTOP)
    sent = await producer.send("saved", step(1, 70))
    assert output(await sent) == 75
    assert output(await producer.ask("saved", step(1, 1000, start=True))) == 1000
    for frozen in (pid, fleet.staff.pid):
        os.kill(frozen, signal.SIGCONT)
    await until(lambda: {(1, "moved"), (1, "restarted")} <= set(fleet.saved.ended))
    assert output(await producer.ask("saved", step(1))) == 1001 and not sent.has_answer


@only("saved")
async def test_a_step_that_kills_every_owner_fails_and_its_neighbours_go_on(fleet, producer):
    await producer.ask_all("saved", [step(i, 5, start=True) for i in (1, 2)])
    killer, neighbour = await producer.ask_all("saved", [step(1, die=True), step(2)])
    assert "died 3 times" in cause(killer) and output(neighbour) == 6


@pytest.mark.parametrize("fault", ["killed", "frozen", "killed with no other"])
async def test_steps_apply_once_and_in_order_while_their_router_is_replaced(fleet, producer, fault):
    if fault != "killed with no other":
        heir = fleet.scheduler()
        wait_until(lambda: heir.events("scheduler is ready"))
    sent = {(model, i): [] for model in ("saved", "own") for i in range(1, 5)}
    for n in range(60):
        if n == 20:
            os.kill(fleet.planner.pid, signal.SIGSTOP if fault == "frozen" else signal.SIGKILL)
        if n == 40 and fault == "frozen":
            await until(lambda: heir.events("routing sequences"))
            os.kill(fleet.planner.pid, signal.SIGCONT)
        for (model, i), steps in sent.items():
            steps.append(await producer.send(model, step(i, start=not n, end=n == 59)))
    for steps in sent.values():
        assert list(map(output, await asyncio.gather(*steps))) == list(range(1, 61))
    assert fleet.own.runs_of(1) == 4 * 60
    await emptied(producer)


async def test_a_step_that_waited_in_the_queue_for_a_router_was_not_idle(cluster):
    Tally(cluster.repository, "hasty", "max_sequence_idle_microseconds: 700000")
    cluster.nats(), cluster.redis(), cluster.gateway()
    scheduler = cluster.scheduler()
    cluster.worker(), cluster.wait_for("hasty")
    async with cluster.producer() as producer:
        await producer.ask("hasty", step(1, 5, start=True))
        scheduler.kill()
        assert output(await producer.ask("hasty", step(1))) == 6


@only("own")
def test_steps_of_one_sequence_may_pass_through_different_gateways(fleet):
    ports = [fleet.http_port, free_port()]
    other = fleet.role("gateway", "--http-port", ports[1])
    wait_until(lambda: other.events("gateway is ready") and is_listening(ports[1]))
    wait_until(lambda: fleet.request("GET", "/v2/health/ready", port=ports[1]).status == 200)
    assert [output(fleet.infer("own", step(1, start=not n), port=ports[n % 2]).json) for n in range(6)] == [
        1,
        2,
        3,
        4,
        5,
        6,
    ]


async def test_without_redis_steps_fail_clearly_and_only_their_sequences_are_lost(fleet, producer):
    await start_both(producer, 1), await start_both(producer, 2)
    await emptied(producer)
    with redis.Redis(port=fleet.redis_port) as store:
        store.save()
    fleet.store.kill()
    for model in ("saved", "own"):
        response = fleet.infer(model, step(1))
        assert response.status == 503 and "Redis, which is unavailable" in response.json["error"]
    # What the router knew about the holes must outlive it.
    fleet.planner.stop(), fleet.store.start()
    assert await sums_of_both(producer, 2) == [6, 6]
    for model in ("saved", "own"):
        assert "sequence lost" in cause(await producer.ask(model, step(1)))


@pytest.mark.parametrize("data", ["none", "older"])
@pytest.mark.parametrize("others", ["stay", "restart"])
async def test_a_redis_that_has_lost_writes_loses_sequences_and_never_answers_wrongly(fleet, producer, data, others):
    await start_both(producer)
    if data == "older":
        with redis.Redis(port=fleet.redis_port) as store:
            store.save()
    assert await sums_of_both(producer) == [6, 6]
    await emptied(producer)
    fleet.store.kill()
    if others == "restart":
        fleet.planner.kill(), fleet.staff.kill()
    fleet.store.start()
    if others == "restart":
        fleet.scheduler(), fleet.worker()
    for model in ("saved", "own"):
        assert "sequence lost" in cause(await producer.ask(model, step(1)))
    await start_both(producer)
    assert await sums_of_both(producer) == [6, 6]


async def test_steps_in_flight_across_a_broker_restart_apply_once(fleet):
    async with fleet.client() as client:

        def send(model, x, **options):
            return asyncio.ensure_future(client.infer(model, {"x": np.int32([[x]])}, sequence_id=1, **options))

        await asyncio.gather(*(send(model, 5, sequence_start=True) for model in ("saved", "own")))
        lines = {model: [send(model, 70, parameters={"gate": "go"}), send(model, 1)] for model in ("saved", "own")}
        await until(lambda: fleet.saved.runs_of(70) and fleet.own.runs_of(70))
        # One step is published and never stored, and another is sent while the broker is away.
        for act in (lambda: os.kill(fleet.broker.pid, signal.SIGSTOP), fleet.broker.kill):
            act()
            for model, steps in lines.items():
                steps.append(send(model, 1))
            await asyncio.sleep(0)
        await asyncio.to_thread(fleet.broker.start)
        fleet.saved.open("go"), fleet.own.open("go")
        for steps in lines.values():
            assert [result["sum"].item() for result in await asyncio.gather(*steps)] == [75, 76, 77, 78]


@only("saved")
async def test_a_step_that_was_answered_needs_no_acknowledgement(fleet):
    async with AsyncClient(fleet.nats_url) as client:
        # The broker's acknowledgements now go where nobody listens.
        client._link[1].outbox._acknowledgements = "_INBOX.nobody."
        x = {"x": np.int32([[1]])}
        steps = [client.infer("saved", x, sequence_id=1, sequence_start=n == 0, timeout=20) for n in range(3)]
        assert [result["sum"].item() for result in await asyncio.gather(*steps)] == [1, 2, 3]


async def test_a_queue_that_the_broker_forgot_loses_its_sequences(fleet, producer):
    await start_both(producer)
    fleet.broker.kill()
    shutil.rmtree(fleet.folder / f"nats-{fleet.nats_port}")
    fleet.broker.start()
    for model in ("saved", "own"):
        await until(lambda model=model: "sequence lost" in fleet.infer(model, step(1)).json["error"])


@only("saved")
async def test_a_step_that_could_not_be_queued_ends_its_sequence(fleet):
    fleet.infer("saved", step(1, 5, start=True))
    fleet.broker.kill()
    assert fleet.infer("saved", step(1)).status == 503
    fleet.broker.start()
    fleet.wait_for("saved")
    assert "sequence lost" in fleet.infer("saved", step(1)).json["error"]
    assert output(fleet.infer("saved", step(1, 9, start=True)).json) == 9


async def test_a_paused_broker_loses_nothing(fleet, producer):
    await start_both(producer)
    os.kill(fleet.broker.pid, signal.SIGSTOP)
    await until(lambda: "not connected" in (fleet.get("/v2/health/ready").content.decode()))
    os.kill(fleet.broker.pid, signal.SIGCONT)
    assert await sums_of_both(producer) == [6, 6]


@only("own")
async def test_a_cancel_outlives_every_router_that_heard_it(fleet, producer):
    steps = [step(1, 5, start=True, gate="go"), step(1, 70), step(1)]
    first, unwanted, later = [await producer.send("own", body) for body in steps]
    await producer.cancel("own", unwanted)
    assert cause(await unwanted).startswith("CANCELLED")
    with redis.Redis(port=fleet.redis_port) as store:
        await until(lambda: store.hexists("inferfleet:sequences:own:1:id:i1", f"doom:{unwanted.reply}"))
    fleet.planner.kill()
    heir = fleet.scheduler()
    await until(lambda: heir.events("routing sequences"))
    fleet.own.open("go")
    assert output(await first) == 5 and "was cancelled" in cause(await later)
    assert fleet.own.runs_of(70) == 0


@only("saved")
async def test_an_owner_that_is_frozen_alone_is_replaced(fleet, producer):
    os.kill(output(await producer.ask("saved", step(1, 5, start=True)), "pid"), signal.SIGSTOP)
    assert output(await producer.ask("saved", step(1))) == 6


def test_with_a_data_dir_saved_sequences_outlive_the_whole_fleet(cluster):
    Tally(cluster.repository, "saved", f"{PATIENT} {STATE}")
    up = cluster.up("--data-dir", "data")
    cluster.infer("saved", step(1, 5, start=True))
    assert up.stop() == 0
    cluster.up("--data-dir", "data")
    assert output(cluster.infer("saved", step(1)).json) == 6


async def test_sequences_that_are_never_ended_cannot_wedge_a_model(cluster):
    """The traffic that makes Triton's reaper spin, with a shorter idle limit."""
    oldest = "oldest { max_candidate_sequences: 3 max_queue_delay_microseconds: 10000 }"
    batching = f"max_sequence_idle_microseconds: 300000 {oldest} {controls()}"
    model = Tally(cluster.repository, "speech", batching, tombstone_microseconds=300_000)
    cluster.nats(), cluster.redis()
    roles = [cluster.scheduler("--log-level", "debug"), cluster.worker("--log-level", "debug"), cluster.gateway()]
    cluster.wait_for("speech")
    async with cluster.producer() as producer:
        answers = await producer.ask_all("speech", [step(i, i, start=not n) for n in range(2) for i in range(1, 31)])
        assert list(map(output, answers)) == [i * n for n in (1, 2) for i in range(1, 31)]
        await until(lambda: sorted(model.ended) == [(i, "expired") for i in range(1, 31)])
        logs = [role.log for role in roles]
        with redis.Redis(port=cluster.redis_port) as store:
            store.config_resetstat()
            await until(lambda: store.dbsize() == 0)
            assert store.info("commandstats").keys() == {"cmdstat_config|resetstat", "cmdstat_dbsize"}
        assert [role.log for role in roles] == logs
        assert cluster.metric("inferfleet_sequences_reaped_total", "speech") == 30
        assert await producer.stored("speech") == 0
        assert output(await producer.ask("speech", step(1, 9, start=True))) == 9
