"""ONNX Runtime on a GPU machine, whether or not its build can use the GPU."""

import numpy as np
import onnxruntime
import pytest
from structlog.testing import capture_logs

from support.backends.loading import Loaded, load_error
from support.models import onnx_model

pytestmark = pytest.mark.gpu

GRAPH = (
    "g (float[N, 3] x) => (float[N, 3] y, int64[N] best) { y = Relu (x) best = ArgMax <axis = 1, keepdims = 0> (x) }"
)
TENSORRT = 'optimization { execution_accelerators { gpu_execution_accelerator { name: "tensorrt" } } }'
PROVIDERS = onnxruntime.get_available_providers()


@pytest.mark.parametrize(("provider", "config"), [("CUDA", None), ("Tensorrt", TENSORRT)], ids=["CUDA", "TensorRT"])
def test_a_provider_runs_batches_of_changing_size_through_bound_buffers(tmp_path, provider, config):
    if f"{provider}ExecutionProvider" not in PROVIDERS:
        pytest.skip(f"this onnxruntime has no {provider} provider")
    model = Loaded(onnx_model(tmp_path, "m", GRAPH, config), "GPU", may_use_cpu=False)
    assert model.model.overlaps and model.model.backend._session.get_providers()[0].startswith(provider)
    for rows in (2, 1, 3):
        x = np.random.default_rng(rows).normal(size=(rows, 3)).astype("f4")
        first, second = model.batch({"x": x}, {"x": -x[:1]})
        np.testing.assert_array_equal(first["y"], np.maximum(x, 0))
        assert (first["best"].ravel().tolist(), second["best"].item()) == (x.argmax(1).tolist(), x[0].argmin())


@pytest.mark.skipif("CUDAExecutionProvider" in PROVIDERS, reason="this onnxruntime can use the GPU")
def test_a_build_for_the_cpu_is_refused_or_warned_of(tmp_path):
    folder = onnx_model(tmp_path, "m", GRAPH)
    assert "needs a working CUDAExecutionProvider" in load_error(folder, kind="GPU", may_use_cpu=False)
    with capture_logs() as lines:
        assert Loaded(folder, "GPU").infer({"x": np.float32([[-1, 0, 1]])})["y"].tolist() == [[0, 0, 1]]
    assert [line["event"] for line in lines] == ["running on the CPU, though there is a GPU"]
