"""The backend's calls, on a stand-in for TensorRT and the GPU."""

import sys

import numpy as np
import pytest
from gpu.test_tensorrt import DOUBLE, TestServing, models, numbers, shapes  # noqa: F401

from inferfleet.schemas.wire.arrays import from_array
from inferfleet.schemas.wire.messages import Request
from support.backends.loading import Loaded, load_error
from support.gpu import lazy_gpu, tensorrt_stand_in

# ruff: noqa: F811

_BOUND = [f"inferfleet.workers.backends.tensorrt.{name}" for name in ("backend", "library", "engine", "build", "lane")]


@pytest.fixture
def trt(monkeypatch):
    """The modules that hold on to the library are imported afresh, and forgotten afterwards."""
    monkeypatch.setitem(sys.modules, "tensorrt", tensorrt_stand_in)
    lazy_gpu.install(monkeypatch)
    for name in _BOUND:
        monkeypatch.delitem(sys.modules, name, raising=False)
    yield tensorrt_stand_in
    for name in _BOUND:
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("logged", "told"),
    [
        ("The engine plan file is not compatible with this version of TensorRT", "by another version of TensorRT"),
        ("The engine plan file is generated on an incompatible device, expecting compute 9.0", "for another GPU"),
        ("Platform specific tag mismatch detected.", "for another operating system"),
        ("Error Code 2: OutOfMemory", "GPU 0 has too little free memory"),
    ],
)
def test_a_plan_that_does_not_load_says_why(models, trt, monkeypatch, logged, told):
    folder = models.plan(DOUBLE, max="x:4x4")
    monkeypatch.setattr(trt.Runtime, "deserialize_cuda_engine", lambda *_: trt.complain(logged))
    error = load_error(folder, kind="GPU")
    assert told in error
    assert logged in error


def test_without_the_library(models, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    assert "inferfleet[tensorrt]" in load_error(models.onnx(DOUBLE), kind="GPU")


def test_tensors_that_cannot_be_served(models, trt, monkeypatch):
    folder = models.plan(DOUBLE, max="x:4x4")
    monkeypatch.setattr(trt.Engine, "get_tensor_format", lambda *_: trt.TensorFormat.CHW4)
    assert "'x' has the format CHW4" in load_error(folder, kind="GPU")
    monkeypatch.setattr(trt.Engine, "get_tensor_dtype", lambda *_: trt.DataType.FP8)
    assert "'x' has the type FP8" in load_error(folder, kind="GPU")


def test_the_plan_for_this_compute_capability_is_taken(models):
    config = 'backend: "tensorrt" cc_model_filenames { key: "9.0" value: "hopper.plan" }'
    assert Loaded(models.plan(DOUBLE, config, "hopper.plan", max="x:5x4"), "GPU").config["max_batch_size"] == 5


def test_another_gpu_or_version_builds_again(models, trt, monkeypatch, tmp_path):
    folder = models.onnx(DOUBLE, shapes(max="x:4x4"))
    Loaded(folder, "GPU")
    for target, name in ((trt, "__version__"), (lazy_gpu.LazyGpu, "name"), (lazy_gpu.LazyGpu, "compute_capability")):
        monkeypatch.setattr(target, name, "12.0")
        Loaded(folder, "GPU")
    assert len(list(tmp_path.glob("cache/inferfleet/*/*.engine"))) == 4


def test_buffers_are_reused(models):
    model = Loaded(models.plan(DOUBLE, max="x:8x512"), "GPU")
    for _ in range(2):
        model.infer({"x": numbers(8, 512)})
    blocks = set(model.model.backend.gpu.blocks)
    for rows in (8, 1, 5, 8):
        model.infer({"x": numbers(rows, 512)})
    assert set(model.model.backend.gpu.blocks) == blocks


def test_a_run_that_is_out_of_memory_is_tried_in_parts(models, trt, monkeypatch):
    model, execute = Loaded(models.plan(DOUBLE, max="x:8x4"), "GPU"), trt.Context.execute_async_v3

    def one_row_at_most(context, stream):
        return execute(context, stream) if context.shapes["x"][0] == 1 else trt.complain("Cuda Runtime (out of memory)")

    monkeypatch.setattr(trt.Context, "execute_async_v3", one_row_at_most)
    for outcome in model.batch({"x": numbers(1, 4)}, {"x": numbers(1, 4)}):
        np.testing.assert_array_equal(outcome["z"], -numbers(1, 4))
    monkeypatch.setattr(trt.Context, "execute_async_v3", lambda *_: trt.complain("Cuda Runtime (out of memory)"))
    backend = model.model.backend
    with pytest.raises(MemoryError, match="cannot run the batch: Cuda Runtime"):
        backend.run(backend.gather([Request([from_array("x", numbers(1, 4))], outputs=("y",))]))


def test_an_engine_whose_rows_meet_is_neither_joined_nor_cut(models, monkeypatch):
    from inferfleet.workers.backends import batching
    from inferfleet.workers.backends.probe import Doubt

    # The stand-in has no operator that reads other rows.
    monkeypatch.setattr(batching, "probe_rows", lambda *_, **__: Doubt("its rows meet", is_proven=True))
    model = Loaded(models.plan(DOUBLE, max="x:8x4"), "GPU")
    assert (model.config["max_batch_size"], model.config["input"][0]["dims"]) == (0, [-1, -1])
    np.testing.assert_array_equal(model.infer({"x": numbers(8, 4)})["z"], -numbers(8, 4))
    assert "no optimization profile" in model.batch({"x": numbers(9, 4)})[0].message


def test_a_written_zero_turns_an_engines_batching_off(models):
    config = 'max_batch_size: 0 input { name: "x" dims: 4 } output { name: "y" dims: 4 }'
    model = Loaded(models.plan(DOUBLE, config, max="x:8x4"), "GPU")
    assert (model.config["max_batch_size"], model.config["input"][0]["dims"]) == (0, [-1, 4])
