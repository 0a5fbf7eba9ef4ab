"""Decoupled models and async ones, as producers on NATS and the Python client see them."""

import asyncio

import msgpack
import numpy as np
import pytest

from inferfleet.client import Client, InferenceError
from support.callers import floats_in
from support.models import X_TO_Y, Puppet, python_model
from support.pipelines import DECOUPLED, Streamer, X, chain, ensemble, numbers_in, read, read_all, stream_body
from support.waiting import PATIENCE, until

MEETING = """
    import asyncio

    class TritonPythonModel:
        present = 0

        async def execute(self, requests):
            (request,) = requests
            orders = json.loads(request.parameters())
            self.present += 1
            while self.present < orders.get("wait_for", 0):
                await asyncio.sleep(0.002)
            if "raise" in orders:
                raise ValueError(orders["raise"])
            response = pb_utils.InferenceResponse([pb_utils.Tensor("y", np.float32([self.present]))])
            request.get_response_sender().send(response, pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
LOCKSTEP = """
    class TritonPythonModel:
        admitted = []

        def execute(self, requests):
            for request in requests:
                if "raise" in request.parameters():
                    raise ValueError("not admitted")
                self.admitted.append(request)
            senders, self.admitted = [request.get_response_sender() for request in self.admitted], []
            for number in range(3):
                for sender in senders:
                    sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("y", np.float32([[number]]))]))
                    sender.send(pb_utils.InferenceResponse([])) if "blanks" in request.parameters() else None
            for sender in senders:
                sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
TOGETHER = """
    import asyncio, sys

    def decorated(function):
        return lambda *arguments: function(*arguments)

    class TritonPythonModel:
        @decorated
        async def execute(self, requests):
            tasks = [asyncio.create_task(self.count(request)) for request in requests]
            await asyncio.gather(*tasks)

        async def count(self, request):
            orders, sender = json.loads(request.parameters()), request.get_response_sender()
            await asyncio.sleep(orders.get("delay", 0))
            for number in range(3):
                if number == orders.get("raise_at"):
                    sys.exit("out of words") if "exit" in orders else int("out of words")
                sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("y", np.float32([[number]]))]))
                await asyncio.sleep(0.002)
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
IN_THREES = "max_batch_size: 3 dynamic_batching { max_queue_delay_microseconds: 20000000 }\n"
BY_SENDER = """
    import threading

    class TritonPythonModel:
        def execute(self, requests):
            for request in requests:
                if "silent" not in request.parameters():
                    threading.Thread(target=self.answer, args=[request]).start()

        def answer(self, request):
            response = pb_utils.InferenceResponse([pb_utils.Tensor("y", request.inputs()[0].as_numpy() + 1)])
            request.get_response_sender().send(response)
            request.get_response_sender().send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
WARMUP = 'model_warmup { name: "w" inputs { key: "x" value { data_type: TYPE_FP32 dims: [1] zero_data: true } } }'


@pytest.fixture(scope="module")
def fleet(shared_cluster):
    repository = shared_cluster.repository
    shared_cluster.streamer = Streamer(repository, config=WARMUP)
    shared_cluster.batched = Streamer(repository, "batched", IN_THREES)
    python_model(repository, "lockstep", X_TO_Y + DECOUPLED + IN_THREES, LOCKSTEP)
    python_model(repository, "together", X_TO_Y + DECOUPLED + IN_THREES, TOGETHER)
    shared_cluster.last = Puppet(repository, "last")
    ensemble(repository, "passed_on", chain("streamer", "last"))
    ensemble(repository, "after_lockstep", chain("lockstep", "last"))
    Streamer(repository, "steps", "sequence_batching { max_sequence_idle_microseconds: 60000000 }")
    python_model(repository, "meeting", X_TO_Y + DECOUPLED, MEETING)
    python_model(repository, "by_sender", X_TO_Y, BY_SENDER)
    shared_cluster.up("--stall-timeout", 3)
    return shared_cluster


@pytest.mark.parametrize("thread", [False, True])
async def test_chunks_are_numbered_and_end_in_one_final_mark(fleet, thread):
    async with fleet.producer() as producer:
        bodies = await read_all(await producer.send("streamer", stream_body("a", count=500, thread=thread)))
        assert [body["chunk"] for body in bodies] == list(range(501)) and {body["id"] for body in bodies} == {"a"}
        assert [floats_in(body) for body in bodies[:-1]] == [[number] for number in range(500)]
        assert bodies[-1]["final"] and bodies[-1]["outputs"] == []
        bodies = await read_all(await producer.send("streamer", stream_body(flag_the_last=True, thread=thread)))
        assert [(floats_in(body), body.get("final")) for body in bodies] == [([0], None), ([1], None), ([2], True)]
        (only,) = await read_all(await producer.send("streamer", stream_body(count=0, thread=thread)))
        assert (only["chunk"], only["final"]) == (0, True)
        await until(lambda: fleet.depth("streamer") == 0)


@pytest.mark.parametrize("shared_memory", [True, False])
async def test_large_chunks_keep_their_order_and_their_content(fleet, shared_memory):
    async with fleet.client(shared_memory=shared_memory) as client:
        parameters = {"count": 12, "width": 400_000, "flag_the_last": True}
        results = [result["y"] async for result in client.stream("streamer", X, parameters=parameters)]
    assert [(y.min(), y.max(), len(y)) for y in results] == [(number, number, 400_000) for number in range(12)]


def test_the_blocking_client_streams_and_cancels_when_it_stops_reading(fleet):
    with Client(fleet.nats_url) as client:
        assert [result["y"][0] for result in client.stream("streamer", X)] == [0, 1, 2]
        assert [result["y"][0] for result in client.stream("by_sender", X)] == [2]
        stream = client.stream("streamer", X, request_id="left", parameters={"gate_at": 1, "gate": "never"})
        next(stream)
        stream.close()
        asyncio.run(until(lambda: "cancelled" in fleet.streamer.notes("left")))
        with pytest.raises(InferenceError, match="decoupled transaction policy"):
            client.infer("streamer", X)


async def test_an_error_that_the_model_sends_is_one_chunk_and_the_stream_goes_on(fleet):
    async with fleet.producer() as producer:
        bodies = await read_all(await producer.send("streamer", stream_body(error_at=1)))
    assert [(body["chunk"], "error" in body) for body in bodies] == [(0, False), (1, True), (2, False), (3, False)]


@pytest.mark.parametrize(
    ("orders", "cause"),
    [
        ({"raise_at": 2}, "message: ValueError: out of words"),
        ({"forget_at": 2}, "without sending TRITONSERVER_RESPONSE_COMPLETE_FINAL"),
        ({"forget_at": 2, "thread": True}, "without sending TRITONSERVER_RESPONSE_COMPLETE_FINAL"),
    ],
)
async def test_a_stream_that_the_model_breaks_off_ends_in_an_error_after_its_chunks(fleet, orders, cause):
    async with fleet.producer() as producer:
        *chunks, failure = await read_all(await producer.send("streamer", stream_body(**orders)))
    assert [floats_in(chunk) for chunk in chunks] == [[0], [1]] and cause in failure["error"]["message"]


@pytest.mark.parametrize(
    ("model", "orders", "sent_before"),
    [
        ("batched", {"raise_at": 1}, [[0]]),
        ("lockstep", {"raise": True}, []),
        ("together", {"raise_at": 0}, []),
        ("together", {"raise_at": 1}, [[0]]),
        ("together", {"raise_at": 1, "exit": True}, [[0]]),
    ],
)
async def test_when_a_batch_raises_its_other_streams_are_whole_and_none_repeats(fleet, model, orders, sent_before):
    async with fleet.producer() as producer:
        bodies = [stream_body(), stream_body(**orders), stream_body(delay=0.05)]
        for body in bodies:
            body["inputs"][0]["shape"] = [1, 1]
        before, culprit, after = [await read_all(s) for s in [await producer.send(model, b) for b in bodies]]
    assert [floats_in(body) for body in before[:-1]] == [floats_in(body) for body in after[:-1]] == [[0], [1], [2]]
    assert before[-1]["final"] and after[-1]["final"]
    assert [floats_in(body) for body in culprit[:-1]] == sent_before and "Failed to process" in culprit[-1]["error"][
        "message"
    ]


async def test_a_response_without_outputs_starts_no_step_of_an_ensemble(fleet):
    async with fleet.client() as client:
        streams = [client.stream("after_lockstep", X, parameters={"blanks": True}) for _ in range(3)]
        assert await asyncio.gather(*map(numbers_in, streams)) == [[1, 2, 3]] * 3


async def test_a_caller_who_does_not_read_holds_the_model_back_and_is_given_up_on(fleet):
    async with fleet.producer() as producer:
        sent = await producer.send("streamer", stream_body("stalled", count=10_000, width=10_000, notes=True))
        *chunks, failure = await read_all(sent, acknowledge=False)
    assert failure["error"]["code"] == "CANCELLED" and "--stall-timeout" in failure["error"]["message"]
    await until(lambda: "cancelled" in fleet.streamer.notes("stalled"))
    # 40 kB each: four acknowledgements' worth on the wire, and 4 MiB in the instance.
    assert len(chunks) == 16 and len(fleet.streamer.notes("stalled")) < 130


async def test_neither_a_slow_reader_nor_a_slow_later_step_is_taken_for_silence(fleet):
    async with fleet.client() as client:
        numbers, orders = [], {"count": 300, "gate": "slow"}
        held_up = asyncio.ensure_future(numbers_in(client.stream("passed_on", X, parameters=orders)))
        async for result in client.stream("streamer", X, parameters={"count": 300}):
            numbers.append(result["y"][0])
            # Longer than the stall timeout passes before it reaches the first chunk that asks.
            await asyncio.sleep(0.25 if len(numbers) < 16 else 0)
        fleet.last.open("slow")
        assert numbers == list(range(300)) and await held_up == list(range(1, 301))


async def test_a_stream_stops_when_it_is_cancelled_when_nobody_listens_and_at_its_deadline(fleet):
    async with fleet.producer() as producer:
        sent = await producer.send("streamer", stream_body("cancelled", gate_at=1, gate="never", thread=True))
        await read(sent)
        await producer.cancel("streamer", sent)
        assert (await read(sent))["error"]["code"] == "CANCELLED"
        sent = await producer.send("streamer", stream_body("late", gate_at=1, gate="never", timeout=1_000_000))
        assert (await read_all(sent))[-1]["error"]["code"] == "DEADLINE_EXCEEDED"
        await producer.store("streamer", msgpack.packb({**stream_body("unheard", count=10**9), "reply": "_INBOX.no"}))
        await until(lambda: all("cancelled" in fleet.streamer.notes(n) for n in ("cancelled", "late", "unheard")))


@pytest.mark.parametrize("gate_at", [0, 1])
async def test_a_request_that_is_delivered_again_while_it_runs_has_one_whole_stream(fleet, gate_at):
    name = f"twice{gate_at}"
    async with fleet.producer() as producer:

        async def delivered():
            return (await producer.connection.jetstream().consumer_info("inferfleet_streamer", "default")).delivered

        sent = await producer.send("streamer", stream_body(name, gate_at=gate_at, gate=name, thread=True))
        await until(lambda: fleet.streamer.notes(name))
        first = await delivered()
        subject = f"$JS.ACK.inferfleet_streamer.default.1.{first.stream_seq}.{first.consumer_seq}.0.0"
        await producer.connection.request(subject, b"-NAK", PATIENCE)
        async with asyncio.timeout(PATIENCE):
            while (await delivered()).consumer_seq == first.consumer_seq:
                await asyncio.sleep(0.01)
        await read_all(await producer.send("streamer", stream_body()))
        fleet.streamer.open(name)
        assert [body.get("chunk") for body in await read_all(sent)] == [0, 1, 2, 3]
    assert fleet.streamer.notes(name) == ["started"]


async def test_async_requests_of_a_decoupled_model_run_side_by_side(fleet):
    async with fleet.client() as client:
        streams = [client.stream("meeting", X, parameters={"wait_for": 20}) for _ in range(20)]
        assert await asyncio.gather(*map(numbers_in, streams)) == [[20]] * 20
        with pytest.raises(InferenceError, match="message: ValueError: alone"):
            await numbers_in(client.stream("meeting", X, parameters={"raise": "alone"}))


async def test_a_model_that_is_not_decoupled_can_answer_later_through_its_sender(fleet):
    async with fleet.client() as client:
        results = await asyncio.gather(*[client.infer("by_sender", {"x": np.float32([n])}) for n in range(50)])
        assert [result["y"][0] for result in results] == list(range(1, 51))
        with pytest.raises(InferenceError, match=r"execute returned None, .* sent no response"):
            await client.infer("by_sender", X, parameters={"silent": True})


async def test_each_step_of_a_decoupled_sequence_has_its_stream(fleet):
    async with fleet.client() as client:
        steps = [
            client.stream(
                "steps", X, sequence_id=5, sequence_start=n == 0, sequence_end=n == 3, parameters={"count": n}
            )
            for n in range(4)
        ]
        assert await asyncio.gather(*map(numbers_in, steps)) == [list(range(n)) for n in range(4)]
        with pytest.raises(InferenceError, match="START flag"):
            await numbers_in(client.stream("steps", X, sequence_id=5))
