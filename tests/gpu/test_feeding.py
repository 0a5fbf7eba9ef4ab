"""A fleet on a real GPU: overlapping batches, sticky errors, and what a Python model can do there."""

import asyncio

import numpy as np
import pytest

from inferfleet.client import InferenceError
from support.models import X_TO_Y, python_model

pytestmark = pytest.mark.gpu

ON_GPU = "max_batch_size: 8 instance_group { kind: KIND_GPU gpus: 0 }\n"
BATCHING = ON_GPU + "dynamic_batching {}\n"
# The product keeps the GPU busy for some milliseconds before the input is read, so a reused buffer would show.
SLOW_ECHO = """
    def forward(self, x):
        busy = torch.ones([4096, 4096], device=x.device)
        return x + (busy @ busy)[0, 0]
"""
LOOK_UP = """
    def forward(self, x):
        return torch.arange(100, device=x.device).float()[x.long()]
"""
CATCHES_ITS_ERRORS = """
    import torch

    class TritonPythonModel:
        def initialize(self, args):
            self.table = torch.arange(100.0, device=f"cuda:{args['model_instance_device_id']}")

        def execute(self, requests):
            return [self.answer(pb_utils.get_input_tensor_by_name(r, "x").as_numpy()) for r in requests]

        def answer(self, x):
            try:
                found = self.table[torch.tensor(x, device=self.table.device).long()]
                return pb_utils.InferenceResponse([pb_utils.Tensor.from_dlpack("y", found)])
            except Exception as error:
                return pb_utils.InferenceResponse(error=pb_utils.TritonError(str(error)))
"""
RUNNING_SUM = """
sequence_batching {
  oldest {} max_sequence_idle_microseconds: 60000000
  state { input_name: "total" output_name: "OUTPUT__1" data_type: TYPE_FP32 dims: 1
    initial_state { name: "zero" data_type: TYPE_FP32 dims: 1 zero_data: true } }
}
"""


@pytest.fixture(scope="module")
def fleet(shared_cluster):
    pytest.importorskip("torch")
    from support.backends.torch_models import script_model

    repository = shared_cluster.repository
    script_model(repository, "echo", X_TO_Y + BATCHING, SLOW_ECHO)
    script_model(repository, "shared_echo", X_TO_Y + BATCHING.replace("gpus: 0", "gpus: 0 count: 2"), SLOW_ECHO)
    script_model(repository, "look_up", X_TO_Y + BATCHING, LOOK_UP)
    python_model(repository, "python_look_up", X_TO_Y + BATCHING, CATCHES_ITS_ERRORS)
    source = "def forward(self, x, total):\n    return total + x, total + x"
    script_model(repository, "sum", X_TO_Y + ON_GPU + RUNNING_SUM, source)
    shared_cluster.process = shared_cluster.up()
    assert {entry["state"] for entry in shared_cluster.index()} == {"READY"}, shared_cluster.index()
    return shared_cluster


@pytest.mark.parametrize("model", ["echo", "shared_echo"])
async def test_under_load_each_caller_gets_its_own_answer(fleet, model):
    async def caller(client, number):
        random = np.random.default_rng(number)
        for _ in range(15):
            x = random.integers(0, 1000, (random.integers(1, 3), 60_000 if number % 8 else 7)).astype("f4")
            np.testing.assert_array_equal((await client.infer(model, {"x": x}))["y"], x + 4096)

    async with fleet.client() as client:
        await asyncio.gather(*(caller(client, number) for number in range(48)))
    assert fleet.metric("inferfleet_instance_restarts_total", model) == 0


@pytest.mark.parametrize("model", ["look_up", "python_look_up"])
async def test_a_failed_assertion_in_a_kernel_restarts_the_instance_and_fails_only_its_cause(fleet, model):
    indices = [*range(20), 10_000, *range(20, 40)]
    async with fleet.client() as client:
        calls = [client.infer(model, {"x": np.float32([[index]])}, timeout=150) for index in indices]
        answers = dict(zip(indices, await asyncio.gather(*calls, return_exceptions=True), strict=True))
        failure = answers.pop(10_000)
        assert isinstance(failure, InferenceError) and "died 3 times" in failure.message, failure
        assert failure.message.endswith("last with a CUDA error")
        assert {index: answer["y"].item() for index, answer in answers.items()} == {i: i for i in range(40)}
        assert (await client.infer(model, {"x": np.float32([[7]])}))["y"].item() == 7
    assert fleet.metric("inferfleet_instance_restarts_total", model) == 3
    assert "CUDA_ERROR_ASSERT" in fleet.process.log


async def test_a_sequence_keeps_its_state_between_steps(fleet):
    async def run(client, number):
        for step in range(5):
            marks = {"sequence_id": number, "sequence_start": step == 0, "sequence_end": step == 4}
            answer = await client.infer("sum", {"x": np.float32([[number]])}, **marks)
            assert answer["y"].item() == number * (step + 1)

    async with fleet.client() as client:
        await asyncio.gather(*(run(client, number) for number in range(1, 7)))
