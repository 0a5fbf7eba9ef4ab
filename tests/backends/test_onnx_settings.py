"""Triton's settings for ONNX Runtime, and its GPU path as far as the CPU build can take it."""

import numpy as np
import onnxruntime as ort
import pytest
from structlog.testing import capture_logs

from inferfleet.scheduler.repository.model_folder import read_model
from inferfleet.schemas.config.rules import ignored_fields
from inferfleet.schemas.errors import ConfigError
from inferfleet.schemas.wire.arrays import dtype_of
from inferfleet.workers.backends.onnx import backend
from inferfleet.workers.backends.onnx.session import CUDA, TENSORRT, gpu_providers, open_session
from support.backends.loading import Loaded, load_error
from support.gpu import lazy_gpu
from support.models import onnx_model

NEGATE = "g (float[N, 2] x) => (float[N, 2] y) { y = Neg (x) }"
X = {"x": np.float32([[1, 2]])}


def parameters(**values):
    return "".join(f'parameters {{ key: "{k}" value {{ string_value: "{v}" }} }}\n' for k, v in values.items())


def accelerators(**options):
    entries = [
        f'gpu_execution_accelerator {{ name: "{name}" '
        + "".join(f'parameters {{ key: "{key}" value: "{value}" }} ' for key, value in own.items())
        + "}"
        for name, own in options.items()
    ]
    return f"optimization {{ execution_accelerators {{ {' '.join(entries)} }} }}\n"


@pytest.fixture
def write(tmp_path):
    return lambda config=None, graph=NEGATE: onnx_model(tmp_path, "m", graph, config)


@pytest.mark.parametrize(
    ("level", "meaning"), [(-1, "ENABLE_BASIC"), (0, "ENABLE_ALL"), (1, "ENABLE_EXTENDED"), (2, "DISABLE_ALL")]
)
def test_thread_graph_and_memory_settings_reach_the_session(write, level, meaning):
    config = parameters(intra_op_thread_count=2, inter_op_thread_count=3, execution_mode=1, enable_mem_pattern=0)
    config += parameters(**{"memory.enable_memory_arena_shrinkage": "cpu:0"})
    model = Loaded(write(config + f"optimization {{ graph {{ level: {level} }} }}"))
    options = model.model.backend._session.get_session_options()
    assert (options.intra_op_num_threads, options.inter_op_num_threads, options.enable_mem_pattern) == (2, 3, False)
    assert (options.execution_mode.name, options.graph_optimization_level.name) == ("ORT_PARALLEL", f"ORT_{meaning}")
    assert model.infer(X)["y"].tolist() == [[-1, -2]] and not list(ignored_fields(model.config))


@pytest.mark.parametrize(
    ("name", "value"),
    [("intra_op_thread_count", "-1"), ("execution_mode", "2"), ("memory.enable_memory_arena_shrinkage", "yes")],
)
def test_a_bad_setting_is_named(write, name, value):
    assert load_error(write(parameters(**{name: value}))).startswith(f"parameters.{name}: must be")


def test_tritons_accelerators_become_the_runtimes_providers(write):
    tensorrt = {
        "precision_mode": "FP16",
        "max_workspace_size_bytes": 1,
        "trt_engine_cache_enable": 1,
        "trt_dla_core": 0,
    }
    config = accelerators(cuda={"arena_extend_strategy": 1, "prefer_nhwc": 1}, tensorrt=tensorrt)
    config = read_model(write(config + parameters(cudnn_conv_algo_search=1, gpu_mem_limit=99)), 1).config
    assert gpu_providers(config) == [
        (
            TENSORRT,
            {
                "trt_fp16_enable": "True",
                "trt_max_workspace_size": "1",
                "trt_engine_cache_enable": "True",
                "trt_dla_core": "0",
            },
        ),
        (
            CUDA,
            {
                "cudnn_conv_algo_search": "HEURISTIC",
                "gpu_mem_limit": "99",
                "arena_extend_strategy": "kSameAsRequested",
                "prefer_nhwc": "1",
            },
        ),
    ]
    assert not list(ignored_fields(config))


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"tensorflow": {}}, "must be 'tensorrt' or 'cuda'"),
        ({"tensorrt": {"precision_mode": "FP8"}}, "precision_mode must be one of FP32, FP16"),
        ({"tensorrt": {"workspace": 1}}, "no option 'workspace'"),
        ({"cuda": {"enable_cuda_graph": 1}}, "CUDA graphs are not supported"),
    ],
)
def test_an_accelerator_that_cannot_be_honoured_is_refused(write, options, error):
    with pytest.raises(ConfigError, match=error):
        gpu_providers(read_model(write(accelerators(**options)), 1).config)


@pytest.mark.filterwarnings("ignore:Specified provider")
@pytest.mark.parametrize("seems_to_have_cuda", [False, True], ids=["a CPU build", "CUDA does not start"])
def test_falling_back_to_the_cpu_is_an_error_or_a_warning(write, monkeypatch, seems_to_have_cuda):
    if seems_to_have_cuda:
        monkeypatch.setattr(ort, "get_available_providers", lambda: [CUDA, "CPUExecutionProvider"])
        monkeypatch.setattr(ort, "preload_dlls", lambda: None)
    error = load_error(write(), kind="GPU", may_use_cpu=False)
    assert "needs a working CUDAExecutionProvider" in error and "inferfleet[gpu]" in error
    with capture_logs() as lines:
        assert Loaded(write(), "GPU").infer(X)["y"].tolist() == [[-1, -2]]
    assert lines[:-1] == [
        {"event": "running on the CPU, though there is a GPU", "reason": error, "log_level": "warning"}
    ]


@pytest.fixture
def pretend_cuda(monkeypatch):
    """The real runtime, with its buffers bound in the host's memory."""
    lazy_gpu.install(monkeypatch)
    monkeypatch.setattr(backend, "_DEVICE_TYPE", "cpu")
    monkeypatch.setattr(backend, "open_session", lambda path, options, _: open_session(path, options, []))


def test_bound_buffers_carry_each_type_and_outputs_of_unknown_shape(write, pretend_cuda):
    graph = """g (int64[N] x, bfloat16[M] b, bool[M] f) => (int64[1, K] found, bfloat16[M] same, bool[M] flipped) {
        found = NonZero (x) same = Identity (b) flipped = Not (f) }"""
    config = 'input [ { name: "x" }, { name: "b" }, { name: "f" } ]'
    config += 'output [ { name: "found" }, { name: "same" }, { name: "flipped" } ]'
    with capture_logs() as lines:
        model = Loaded(write(config, graph), "GPU")
    assert model.model.overlaps and lines[0]["operators"] == {"NonZero": 1, "Identity": 1, "Not": 1}
    rest = {"b": np.array([1.5, -2], dtype_of("BF16")), "f": np.array([True, False])}
    for x, found in (([0, 5, 0, 7], [1, 3]), ([0], []), ([], [])):
        answer = {name: array.tolist() for name, array in model.infer({"x": np.int64(x), **rest}).items()}
        assert answer == {"found": [found], "same": [1.5, -2], "flipped": [False, True]}


def test_a_model_with_strings_runs_unbound(write, pretend_cuda):
    model = Loaded(write(graph="g (string[N, 1] x) => (string[N, 1] y) { y = Identity (x) }"), "GPU")
    assert not model.model.overlaps and model.infer({"x": np.array([["a"]])})["y"].tolist() == [[b"a"]]
