"""One Python model calls another."""

import asyncio

import numpy as np
import pytest

from inferfleet.client import InferenceError
from support.models import X_TO_Y, Puppet, python_model
from support.pipelines import DECOUPLED, Streamer, numbers_in
from support.waiting import PATIENCE, until

ROWS = {"x": np.float32([[1, 2]])}
BATCHES = "max_batch_size: 8 dynamic_batching {}\n"
WARMUP = 'model_warmup { name: "w" inputs { key: "x" value { data_type: TYPE_FP32 dims: [1] zero_data: true } } }\n'
# `call` names the model to call, and the other parameters are passed on to it.
CALLER = """
    import asyncio, os, time

    class TritonPythonModel:
        def initialize(self, args):
            self.folder = args["model_repository"]
            self.chores, self.worker = asyncio.Queue(), None

        async def execute(self, requests):
            return await asyncio.gather(*map(self.answer, requests))

        async def work(self):
            while True:
                call, sender = await self.chores.get()
                sender.send(await call.async_exec(), pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

        async def answer(self, request):
            orders = json.loads(request.parameters())
            if wait := orders.pop("first_wait_for", ""):
                open(f"{self.folder}/waiting", "w").close()
                while not os.path.exists(f"{self.folder}/{wait}"):
                    time.sleep(0.002)
            model, _, orders["call"] = orders.get("call", "child").partition(" ")
            how, timeout = orders.pop("how", "exec"), orders.pop("own_timeout", 0)
            x = request.inputs()[0].as_numpy()
            if not model:
                return pb_utils.InferenceResponse([pb_utils.Tensor("y", x)])
            call = pb_utils.InferenceRequest(
                model_name=model.encode(), requested_output_names=[b"y"], request_id=request.request_id().encode(),
                inputs=[pb_utils.Tensor("x", x[0] if model == "streamer" else x)], parameters=orders,
                timeout=timeout, correlation_id=1 << 64 if how == "unsendable" else 0,
                preferred_memory=pb_utils.PreferredMemory(pb_utils.TRITONSERVER_MEMORY_CPU), trace=request.trace(),
            )
            if how == "stream":
                responses = call.exec(decoupled=True)
                once, again = ([t.as_numpy()[0] for r in responses for t in r.output_tensors()] for _ in range(2))
                assert once == again
                return pb_utils.InferenceResponse([pb_utils.Tensor("y", np.float32([once]))])
            if how == "give up":
                responses = await call.async_exec(decoupled=True)
                next(responses)
                responses.cancel()
                return list(responses)[-1]
            if how == "await the first":
                opening = call.async_exec(decoupled=True)
                done, _ = await asyncio.wait([opening], timeout=0.2)
                opening.cancel()
                return pb_utils.InferenceResponse([], None, {"was_given": bool(done)})
            if how == "cancel":
                (answer := call.async_exec()).cancel()
                return await answer
            if how == "delegate":
                self.worker = self.worker or asyncio.create_task(self.work())
                return self.chores.put_nowait((call, request.get_response_sender()))
            if how == "ask":
                states = [pb_utils.is_model_ready(*which) for which in ([b"child"], ["child", "2"], ["nobody"])]
                return pb_utils.InferenceResponse([pb_utils.Tensor("y", np.float32([states]))])
            if how == "fan out":
                answers = await asyncio.gather(*[call.async_exec() for _ in range(8)])
                return answers[-1]
            return call.exec() if how == "exec" else await call.async_exec()
"""
RELAY = """
    import threading

    class TritonPythonModel:
        def execute(self, requests):
            for request in requests:
                threading.Thread(target=self.relay, args=[request]).start()

        def relay(self, request):
            sender = request.get_response_sender()
            call = pb_utils.InferenceRequest(
                model_name="streamer", requested_output_names=["y"], inputs=request.inputs(),
                request_id=request.request_id(), parameters=json.loads(request.parameters()),
            )
            for response in call.exec(decoupled=True):
                if response.output_tensors():
                    sender.send(response)
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
FORKER = """
    import multiprocessing, time

    def call(x, model="same", parameters=None):
        x = pb_utils.Tensor("x", np.float32([[x]] if model == "same" else [x]))
        call = pb_utils.InferenceRequest("", 0, [x], ["y"], model, parameters=parameters)
        responses = [call.exec()] if model == "same" else call.exec(decoupled=True)
        return [t.as_numpy().item() for response in responses for t in response.output_tensors()]

    def is_ready():
        return pb_utils.is_model_ready("same")

    class TritonPythonModel:
        def initialize(self, args):
            self.pool = multiprocessing.get_context("fork").Pool(3)
            while not self.pool.apply(is_ready):
                time.sleep(0.05)
            self.at_start = self.pool.apply(call, [1])

        def execute(self, requests):
            (request,) = requests
            calls = [(x, "same", json.loads(request.parameters())) for x in request.inputs()[0].as_numpy()]
            y = pb_utils.Tensor("y", np.float32(self.pool.starmap(call, calls, 1)).ravel())
            said = {"at_start": str(self.at_start), "stream": str(self.pool.apply(call, [0, "streamer"]))}
            return [pb_utils.InferenceResponse([y], None, said | {"is_ready": self.pool.apply(is_ready)})]
"""


@pytest.fixture(scope="module")
def fleet(shared_cluster):
    repository, fleet = shared_cluster.repository, shared_cluster
    fleet.child, fleet.streamer = Puppet(repository, "child"), Streamer(repository)
    Puppet(repository, "eights", "max_batch_size: 8 dynamic_batching { max_queue_delay_microseconds: 20000000 }")
    python_model(repository, "caller", X_TO_Y + BATCHES + WARMUP, CALLER)
    python_model(repository, "pair", X_TO_Y + "max_batch_size: 8 instance_group { count: 2 }", CALLER)
    python_model(repository, "relay", X_TO_Y + DECOUPLED, RELAY)
    Puppet(repository, "same", "max_batch_size: 8 instance_group { count: 2 }")
    python_model(repository, "forker", X_TO_Y, FORKER)
    fleet.up()
    return fleet


@pytest.mark.parametrize("how", ["exec", "async_exec"])
async def test_a_model_gets_anothers_outputs_and_parameters(fleet, how):
    large = np.arange(500_000, dtype=np.float32).reshape(1, -1)
    async with fleet.client() as client:
        result = await client.infer("caller", {"x": large}, parameters={"how": how, "colour": "red"}, request_id="r")
    assert np.array_equal(result["y"], large + 1)
    assert (result.parameters["colour"], result.parameters["saw_id"]) == ("red", "r")


def test_a_warm_up_can_call_another_model(fleet):
    assert fleet.child.batches[0] == [""]


async def test_calls_made_side_by_side_share_a_batch(fleet):
    async with fleet.client() as client:
        result = await client.infer("caller", ROWS, parameters={"call": "eights", "how": "fan out"})
    assert result.parameters["requests"] == 8


async def test_a_model_reads_a_stream_and_can_cancel_it(fleet):
    async with fleet.client() as client:
        result = await client.infer("caller", ROWS, parameters={"call": "streamer", "how": "stream", "count": 200})
        assert result["y"].tolist() == [list(range(200))]
        orders = {"call": "streamer", "how": "give up", "gate_at": 1, "gate": "never"}
        # The stream ends as its model ends it, which is with an empty final response.
        assert not await client.infer("caller", ROWS, parameters=orders, request_id="enough")
        assert "cancelled" in fleet.streamer.notes("enough")


async def test_an_awaited_stream_is_given_only_with_its_first_response_and_can_be_cancelled_until_then(fleet):
    orders = {"call": "streamer", "how": "await the first", "gate_at": 0, "gate": "never"}
    async with fleet.client() as client:
        assert not (await client.infer("caller", ROWS, parameters=orders, request_id="early")).parameters["was_given"]
        assert await numbers_in(client.stream("streamer", {"x": np.float32([1])})) == [0, 1, 2]


async def test_forked_children_call_other_models_side_by_side_and_within_their_requests_deadline(fleet):
    async with fleet.client() as client:
        result = await client.infer("forker", {"x": np.float32([1, 2, 3, 4])})
        assert result["y"].tolist() == [2, 3, 4, 5]
        assert result.parameters == {"at_start": "[2.0]", "stream": "[0.0, 1.0, 2.0]", "is_ready": True}
        gated = {"gate": "never"}
        with pytest.raises(InferenceError, match="timeout expired"):
            await client.infer("forker", {"x": np.float32([1])}, parameters=gated, timeout=0.5)
        # The child that made that call is free again.
        assert (await client.infer("forker", {"x": np.float32([7])}))["y"].tolist() == [8]


async def test_a_thread_relays_a_stream_and_its_callers_leaving_passes_down(fleet):
    x = {"x": np.float32([1])}
    async with fleet.client() as client:
        assert await numbers_in(client.stream("relay", x, parameters={"count": 100})) == list(range(100))
        stream = client.stream("relay", x, request_id="left", parameters={"gate_at": 1, "gate": "never"})
        await anext(stream)
        await stream.aclose()
        await until(lambda: "cancelled" in fleet.streamer.notes("left"))


@pytest.mark.parametrize(
    ("orders", "code", "cause"),
    [
        (
            {"call": "nobody"},
            "NOT_FOUND",
            "Model 'nobody' is not ready. Error when running inference: Request for unknown model",
        ),
        ({"call": "streamer"}, "UNIMPLEMENTED", "use exec(decoupled=True)"),
        ({"refuse": "not today"}, "INVALID_ARGUMENT", "not today"),
        ({"gate": "never", "own_timeout": 200_000}, "UNAVAILABLE", "timeout expired"),
        ({"how": "unsendable"}, "INVALID_ARGUMENT", "cannot be encoded"),
        ({"how": "cancel"}, "INTERNAL", "message: CancelledError"),
        ({"call": "caller"}, "UNAVAILABLE", "every instance of model 'caller' is waiting for this call"),
        ({"call": "pair caller"}, "UNAVAILABLE", "every instance of model 'caller' is waiting for this call"),
        ({"call": "pair pair pair"}, "UNAVAILABLE", "every instance of model 'pair' is waiting for this call"),
    ],
)
async def test_a_call_that_fails_gives_a_response_with_the_cause(fleet, orders, code, cause):
    async with fleet.client() as client:
        with pytest.raises(InferenceError) as raised:
            await client.infer("caller", ROWS, parameters=orders)
    assert raised.value.code == code and cause in raised.value.message
    assert not fleet.processes[0].events("instance died")


async def test_a_task_goes_on_between_batches_and_outlives_the_request_that_started_it(fleet):
    async with fleet.client() as client:
        with pytest.raises(InferenceError, match="not today"):
            await client.infer("caller", ROWS, parameters={"how": "delegate", "refuse": "not today"}, timeout=20)
        assert (await client.infer("caller", ROWS, parameters={"how": "delegate"}))["y"].tolist() == [[2, 3]]


async def test_a_model_with_another_instance_can_call_itself(fleet):
    async with fleet.client() as client:
        for _ in range(10):
            assert (await client.infer("pair", ROWS, parameters={"call": "pair child"}, timeout=20))["y"].sum() == 5


async def test_a_model_can_ask_which_models_are_ready(fleet):
    async with fleet.client() as client:
        assert (await client.infer("caller", ROWS, parameters={"how": "ask"}))["y"].tolist() == [[1, 0, 0]]


@pytest.mark.parametrize("leaves_by", ["cancelling", "deadline"])
async def test_a_caller_who_leaves_stops_the_call_made_for_it(fleet, leaves_by):
    (fleet.child.folder / "saw-cancel").unlink(missing_ok=True)
    async with fleet.client() as client:
        options = {"request_id": leaves_by, "parameters": {"call": "pair child", "gate": "never"}}
        call = asyncio.ensure_future(
            client.infer("caller", ROWS, timeout=2 if leaves_by == "deadline" else 99, **options)
        )
        await until(lambda: leaves_by in fleet.child.started)
        if leaves_by == "cancelling":
            call.cancel()
        await until(lambda: fleet.child.has("saw-cancel"))
        await asyncio.gather(call, return_exceptions=True)


async def test_a_worker_that_stops_serves_a_first_call_to_a_model_that_has_already_gone(cluster):
    child, folder = (
        Puppet(cluster.repository, "child"),
        python_model(cluster.repository, "caller", X_TO_Y + BATCHES, CALLER),
    )
    _, _, _, worker = cluster.nats(), cluster.scheduler(), cluster.gateway(), cluster.worker()
    cluster.wait_for("caller"), cluster.wait_for("child")
    async with cluster.client() as client:
        call = asyncio.ensure_future(client.infer("caller", ROWS, parameters={"first_wait_for": "go"}))
        await until((folder / "waiting").exists)
        worker.popen.terminate()
        await until(lambda: child.has("finalized"))
        (folder / "go").touch()
        assert (await call)["y"].tolist() == [[2, 3]]
    assert worker.popen.wait(PATIENCE) == 0
