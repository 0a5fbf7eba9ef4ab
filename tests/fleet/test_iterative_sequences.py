"""Requests that a model reschedules, step by step, until they are done."""

import asyncio

import numpy as np
import pytest

from inferfleet.client import InferenceError
from support.models import X_TO_Y, python_model
from support.pipelines import DECOUPLED, numbers_in

ITERATIVE_CONFIG = """
    max_batch_size: 4
    sequence_batching {
      iterative_sequence: true
      control_input { name: "start" control { kind: CONTROL_SEQUENCE_START fp32_false_true: [0, 1] } }
      control_input { name: "id" control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_UINT64 } }
    }
"""
# It answers with the number of requests that it has been given. A 0 ends every stream.
LINGERING = """
    class TritonPythonModel:
        senders = []

        def execute(self, requests):
            for request in requests:
                self.senders.append(request.get_response_sender())
                count = pb_utils.Tensor("y", np.float32([[len(self.senders)]]))
                self.senders[-1].send(pb_utils.InferenceResponse([count]))
                for sender in [] if request.inputs()[0].as_numpy().item() else self.senders:
                    sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
COUNTDOWN = """
    import time

    class TritonPythonModel:
        def initialize(self, args):
            self.left = {}
            self.streams = pb_utils.using_decoupled_model_transaction_policy(json.loads(args["model_config"]))

        def execute(self, requests):
            responses = [self.step(request, len(requests)) for request in requests]
            return None if self.streams else responses

        def step(self, request, batch):
            given = {tensor.name(): tensor.as_numpy().item() for tensor in request.inputs()}
            x, start, key = given["x"], given["start"], given["id"]
            assert key == request.correlation_id() and bool(start) == bool(request.flags()) == (key not in self.left)
            self.left[key] = self.left.get(key, x) - 1
            seen = {"batch": batch, "live": len(self.left)}
            response = pb_utils.InferenceResponse([pb_utils.Tensor("y", np.float32([[self.left[key]]]))], None, seen)
            if self.left[key]:
                request.set_release_flags(pb_utils.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)
                time.sleep(0.001)
            if self.streams:
                request.get_response_sender().send(response, 0 if self.left[key] else 1)
            return None if self.left[key] else response

        def sequence_ended(self, key, reason):
            self.left.pop(key, None)
"""


@pytest.fixture
def fleet(cluster):
    python_model(cluster.repository, "countdown", X_TO_Y + ITERATIVE_CONFIG + DECOUPLED, COUNTDOWN)
    python_model(cluster.repository, "quiet_countdown", X_TO_Y + ITERATIVE_CONFIG, COUNTDOWN)
    python_model(cluster.repository, "lingering", X_TO_Y + ITERATIVE_CONFIG + DECOUPLED, LINGERING)
    cluster.up()
    return cluster


async def test_a_request_that_is_not_rescheduled_runs_once_however_long_its_stream_stays_open(fleet):
    async with fleet.client() as client:
        first = client.stream("lingering", {"x": np.float32([[1]])})
        assert (await anext(first))["y"].item() == 1
        assert await numbers_in(client.stream("lingering", {"x": np.float32([[0]])})) == [2]
        assert await numbers_in(first) == []


async def test_iterative_requests_join_a_running_batch_and_free_their_slots(fleet):
    async with fleet.client() as client:
        endless = client.stream("countdown", {"x": np.float32([[1e7]])})
        assert (await anext(endless)).parameters["batch"] == 1
        beside = [result async for result in client.stream("countdown", {"x": np.float32([[3]])})]
        assert [(result["y"].item(), result.parameters["batch"]) for result in beside] == [(2, 2), (1, 2), (0, 2)]
        await endless.aclose()
        many = [client.stream("countdown", {"x": np.float32([[n]])}) for n in range(1, 13)]
        assert await asyncio.gather(*map(numbers_in, many)) == [list(range(n))[::-1] for n in range(1, 13)]
        (last,) = [result async for result in client.stream("countdown", {"x": np.float32([[1]])})]
        assert last.parameters["live"] == 1
        assert (await client.infer("quiet_countdown", {"x": np.float32([[5]])}))["y"].item() == 0
        with pytest.raises(InferenceError, match="batch-size 1"):
            await client.infer("quiet_countdown", {"x": np.float32([[5], [5]])})

        # Background requests leave the last of the four slots free.
        endless = [client.stream("countdown", {"x": np.float32([[1e7]])}, background=True) for _ in range(5)]
        firsts = [asyncio.ensure_future(anext(stream)) for stream in endless]
        await asyncio.gather(*firsts[:3])
        (live,) = [result async for result in client.stream("countdown", {"x": np.float32([[1]])})]
        assert live.parameters["live"] == 4 and not firsts[3].done()
        for first in firsts:
            first.cancel()
