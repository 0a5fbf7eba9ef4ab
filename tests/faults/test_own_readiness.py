"""A Python model's `is_ready`."""

import asyncio

import pytest
import tritonclient.grpc

from support.callers import body_of
from support.models import X_TO_Y, python_model
from support.waiting import until

MODEL = """
    import time
    from pathlib import Path

    class TritonPythonModel:
        def initialize(self, args):
            self.folder = Path(args["model_repository"])

        {kind} is_ready(self):
            return eval((self.folder / "verdict").read_text())

        def execute(self, requests):
            (self.folder / "busy").touch()
            while not (self.folder / "go").exists():
                time.sleep(0.005)
            return [pb_utils.InferenceResponse([]) for _ in requests]
"""


@pytest.fixture(scope="module")
def fleet(shared_cluster):
    for name, kind in (("plain", "def"), ("coroutine", "async def")):
        python_model(shared_cluster.repository, name, X_TO_Y + "max_batch_size: 1", MODEL.format(kind=kind))
    shared_cluster.up("--grpc-port", shared_cluster.grpc_port)
    return shared_cluster


@pytest.mark.parametrize("model", ["plain", "coroutine"])
async def test_it_decides_the_models_readiness_even_during_a_batch(fleet, model):
    folder = fleet.repository / model
    running = asyncio.ensure_future(asyncio.to_thread(fleet.infer, model, body_of()))
    await until((folder / "busy").exists)
    verdicts = {"True": "", "False": "returned False", "1": "no boolean", "1 / 0": "raised ZeroDivisionError"}
    with tritonclient.grpc.InferenceServerClient(f"127.0.0.1:{fleet.grpc_port}") as client:
        for verdict, reason in verdicts.items():
            (folder / "verdict").write_text(verdict)
            response = fleet.get(f"/v2/models/{model}/ready")
            assert response.status == (400 if reason else 200) and reason in response.content.decode()
            assert client.is_model_ready(model) == (not reason) and fleet.is_ready()
    (folder / "go").touch()
    assert (await running).status == 200
