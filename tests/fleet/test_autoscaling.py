"""What autoscalers are told, and workers that scale themselves."""

import asyncio
import contextlib
import http.client
import json

import psutil

from support.callers import body_of, floats_in
from support.models import X_TO_Y, Puppet, python_model
from support.processes import is_alive
from support.sequences import PATIENT, STATE, Tally, output, step
from support.waiting import PATIENCE, until, wait_until

ONE_BY_ONE = "max_batch_size: 1"
LOAD = ("depth", "in_flight", "oldest_age_seconds", "arrivals_per_second", "wanted_instances")
IDLE = dict.fromkeys(LOAD, 0)
SLOW_TO_UNLOAD = """
    import pathlib, time

    class TritonPythonModel:
        def initialize(self, args):
            self.folder = pathlib.Path(args["model_repository"])

        def execute(self, requests):
            tensors = [pb_utils.get_input_tensor_by_name(request, "x") for request in requests]
            return [pb_utils.InferenceResponse([pb_utils.Tensor("y", x.as_numpy() + 1)]) for x in tensors]

        def finalize(self):
            (self.folder / "unloading").touch()
            while not (self.folder / "unload").exists():
                time.sleep(0.005)
"""


def start(cluster, *models):
    """Everything but workers. Returns the gateway."""
    cluster.nats(), cluster.redis(), cluster.scheduler()
    gateway = cluster.gateway()
    for model in models:
        wait_until(lambda model=model: signal(cluster, model))
    wait_until(lambda: gateway.events("gateway is ready"))
    return gateway


def signal(cluster, model):
    with contextlib.suppress(ConnectionError):
        queues = cluster.get("/v2/fleet/queues").json.get("queues", ())
        return next((queue for queue in queues if queue["model"] == model), None)


async def reaches(cluster, model, **figures):
    seen = {}
    with contextlib.suppress(AssertionError):
        await until(lambda: seen.update(signal(cluster, model)) or figures.items() <= seen.items())
    assert {name: seen[name] for name in figures} == figures
    return seen


async def read_three_ways(cluster, producer, model):
    gauges = {
        sample.name.removeprefix("inferfleet_queue_"): sample.value
        for sample in cluster.samples()
        if sample.name.startswith("inferfleet_queue_") and sample.labels == {"model": model}
    }
    queues = json.loads((await producer.connection.request("inferfleet.queues", b"", 10)).data)["queues"]
    (by_nats,) = [queue for queue in queues if queue["model"] == model]
    return gauges, by_nats, signal(cluster, model)


async def all_say(cluster, producer, model, **figures):
    await reaches(cluster, model, **figures)
    readings = await read_three_ways(cluster, producer, model)
    for reading in readings:
        assert {name: reading.get(name) for name in figures} == figures
    return readings


def scaling_worker(cluster, most, least=0, delay=1):
    return cluster.worker("--min-instances", least, "--max-instances", most, "--scale-down-delay", delay)


def sizes(worker, model="puppet"):
    return [event["instances"] for event in worker.events("scaling") if event["model"] == model]


async def is_silent(producer):
    """Whether nobody asks the fleet or the broker anything, for three heartbeats."""
    subjects = ("inferfleet.fleet.ask", "$JS.API.>")
    beats = await producer.connection.subscribe("inferfleet.fleet.member.*")
    subscriptions = [await producer.connection.subscribe(subject) for subject in subjects]
    members = []
    while not members or members.count(members[0]) < 3:
        members.append((await beats.next_msg(30)).subject)
    return not any(subscription.pending_msgs for subscription in subscriptions)


async def test_signals_agree_with_a_worker_and_without_and_reach_zero_when_callers_leave(cluster):
    puppet = Puppet(cluster.repository, config=ONE_BY_ONE)
    gateway = start(cluster, "puppet")
    worker = cluster.worker()
    async with cluster.producer() as producer:
        await all_say(cluster, producer, "puppet", **IDLE, capacity_per_instance=None)
        assert floats_in(await producer.ask("puppet", body_of(sleep=0.5))) == [2.0]
        capacity = await until(lambda: signal(cluster, "puppet")["capacity_per_instance"])
        assert 0 < capacity <= 2

        held = [await producer.send("puppet", body_of(gate="go")) for _ in range(4)]
        await all_say(cluster, producer, "puppet", depth=3, in_flight=1, capacity_per_instance=capacity)
        for sent in held:
            await producer.cancel("puppet", sent)
        await all_say(cluster, producer, "puppet", depth=0, in_flight=0, oldest_age_seconds=0)
        assert puppet.has("saw-cancel") and worker.stop() == 0

        # A gateway that never met the worker.
        gateway.stop()
        gateway = cluster.gateway()
        await until(lambda: gateway.events("gateway is ready"))
        callers = [http.client.HTTPConnection("127.0.0.1", cluster.http_port) for _ in range(10)]
        for caller in callers:
            caller.request("POST", "/v2/models/puppet/infer", json.dumps(body_of()))
        queued = [await producer.send("puppet", body_of()) for _ in range(20)]
        await until(lambda: signal(cluster, "puppet")["arrivals_per_second"] > 0)
        readings = await all_say(cluster, producer, "puppet", depth=30, in_flight=0)
        assert 0 < readings[0]["oldest_age_seconds"] <= readings[2]["oldest_age_seconds"]
        assert readings[2]["instances"] == 0 and all(reading["wanted_instances"] > 3 for reading in readings)
        (remembered,) = {reading["capacity_per_instance"] for reading in readings}
        assert capacity / 1.25 <= remembered <= capacity * 1.25

        for caller in callers:
            caller.close()
        await all_say(cluster, producer, "puppet", depth=20)
        for sent in queued:
            await producer.cancel("puppet", sent)
        await all_say(cluster, producer, "puppet", **IDLE, capacity_per_instance=remembered)


async def test_a_sequence_model_wants_a_slot_for_each_sequence_and_sleeps_only_without_any(cluster):
    tally = Tally(cluster.repository, "tally", f"{PATIENT} oldest {{ max_candidate_sequences: 2 }} {STATE}")
    start(cluster, "tally")
    async with cluster.producer() as producer:
        firsts = [await producer.send("tally", step(key, start=True)) for key in range(1, 6)]
        await all_say(cluster, producer, "tally", depth=5, in_flight=0, wanted_instances=3)
        for sent in firsts[3:]:
            await producer.cancel("tally", sent)
        await all_say(cluster, producer, "tally", depth=3, wanted_instances=2)

        worker = scaling_worker(cluster, most=3)
        assert [output(await sent) for sent in firsts[:3]] == [1, 1, 1]
        await all_say(cluster, producer, "tally", **IDLE | {"wanted_instances": 2})
        lasts = [await producer.send("tally", step(1, gate="go")), await producer.send("tally", step(1, end=True))]
        await all_say(cluster, producer, "tally", depth=1, in_flight=1)
        tally.open("go")
        lasts += [await producer.send("tally", step(key, end=True)) for key in (2, 3)]
        assert [output(await sent) for sent in lasts] == [2, 3, 2, 2]
        await all_say(cluster, producer, "tally", **IDLE)
        await until(lambda: not worker.instances())
        assert sizes(worker, "tally") in ([1, 2, 0], [1, 2, 1, 0])
        assert output(await producer.ask("tally", step(9, 7, start=True, end=True))) == 7


async def test_a_worker_wakes_grows_shrinks_and_sleeps_without_losing_a_request(cluster):
    puppet = Puppet(cluster.repository, config=ONE_BY_ONE)
    slow = python_model(cluster.repository, "slow", X_TO_Y + ONE_BY_ONE, SLOW_TO_UNLOAD)
    start(cluster, "puppet", "slow")
    worker = scaling_worker(cluster, most=3)
    await until(cluster.is_ready)
    assert cluster.is_ready("puppet") and cluster.get("/v2/models/puppet").status == 200 and not worker.instances()
    async with cluster.producer() as producer:
        puppet.open("hold-loading")
        first = await producer.send("puppet", body_of(sleep=0.3))
        await until(worker.descendants)
        assert cluster.is_ready("puppet") and not first.has_answer
        (puppet.folder / "hold-loading").unlink()
        assert floats_in(await first) == floats_in(await producer.ask("slow", body_of())) == [2.0]
        assert sizes(worker)[0] == 1

        await until(lambda: signal(cluster, "puppet")["capacity_per_instance"])
        burst = [await producer.send("puppet", {"id": str(x), **body_of(x, gate="go")}) for x in range(60)]
        await reaches(cluster, "puppet", instances=3, in_flight=3, depth=57)
        puppet.open("go")
        assert [floats_in(await sent) for sent in burst] == [[x + 1] for x in range(60)]
        assert sorted(puppet.started[1:]) == sorted(map(str, range(60)))

        # A trickle goes on while instances leave.
        while sizes(worker)[-1] > 1:
            assert floats_in(await producer.ask("puppet", body_of(sleep=0.02))) == [2.0]
            await asyncio.sleep(0.1)

        await until((slow / "unloading").exists)
        assert cluster.is_ready("slow")
        assert floats_in(cluster.infer("slow", body_of(5.0)).json) == [6.0]
        (slow / "unload").touch()

        await until(lambda: not worker.instances() and sizes(worker)[-1] == 0)
        history = sizes(worker)
        peak = history.index(3)
        # On a slow machine it falls asleep once before the burst.
        growth = history[2 if history[1] == 0 else 0 : peak]
        assert growth == sorted(growth) and history[peak:] == sorted(history[peak:], reverse=True)
        assert sizes(worker, "slow") == [1, 0, 1, 0]
        # The last surveys and looks at the queues come first.
        async with asyncio.timeout(PATIENCE):
            while not await is_silent(producer):
                pass
    assert cluster.is_ready() and cluster.is_ready("puppet")


async def test_two_workers_share_the_wanted_count_and_one_takes_over_from_the_other(cluster):
    puppet = Puppet(cluster.repository, config=ONE_BY_ONE)
    start(cluster, "puppet")
    async with cluster.producer() as producer:
        announcements, scaling = await producer.connection.subscribe("inferfleet.fleet.member.*"), set()
        workers = [scaling_worker(cluster, most=2, delay=60) for _ in range(2)]
        while len(scaling) < 2:
            message = await announcements.next_msg(30)
            scaling |= {message.subject} if b"loads_on_demand\xc3" in message.data else set()
        assert floats_in(await producer.ask("puppet", body_of(sleep=1))) == [2.0]
        await until(lambda: signal(cluster, "puppet")["capacity_per_instance"])
        assert sorted(map(sizes, workers)) == [[], [1]]

        held = [await producer.send("puppet", body_of(x, gate="go")) for x in range(12)]
        await until(lambda: all(sizes(worker) for worker in workers))
        family = [psutil.Process(workers[0].pid), *workers[0].descendants()]
        workers[0].kill()
        await until(lambda: not any(map(is_alive, family)) and sizes(workers[1])[-1] == 2)
        puppet.open("go")
        assert [floats_in(await sent) for sent in held] == [[x + 1] for x in range(12)]


async def test_a_model_that_cannot_load_does_not_go_back_to_reading_as_ready(cluster):
    python_model(cluster.repository, "broken", X_TO_Y, "raise ValueError('no weights')")
    Puppet(cluster.repository)
    start(cluster, "broken")
    worker = scaling_worker(cluster, most=1, delay=0.1)
    async with cluster.producer() as producer:
        assert "no weights" in (await producer.ask("broken", body_of()))["error"]["message"]
        # The other model shows that there has been time to fall asleep.
        assert floats_in(await producer.ask("puppet", body_of())) == [2.0]
        await until(lambda: sizes(worker) == [1, 0])
    assert sizes(worker, "broken") == [1] and not cluster.is_ready("broken")
