"""Builds small engines and serves them. test_tensorrt_backend.py runs the same class on a stand-in."""

import numpy as np
import pytest

from inferfleet.schemas.errors import Code, InferenceError
from support.backends.loading import Loaded, load_error
from support.models import onnx_model, write_model

pytestmark = pytest.mark.gpu

DOUBLE = "g (float[N, M] x) => (float[N, M] y, float[N, M] z) { y = Add(x, x) z = Neg(x) }"
# Profile 0 is for many short rows, and 1 for a few long ones.
TWO_PROFILES = {"min": "x:4x1,x:1x1", "opt": "x:8x4,x:2x64", "max": "x:8x8,x:2x64"}


@pytest.fixture
def trt():
    return pytest.importorskip("tensorrt")


def shapes(**bounds):
    return "".join(
        f'parameters {{ key: "trt_profile_{key}_shapes" value {{ string_value: "{text}" }} }}\n'
        for key, text in bounds.items()
    )


def numbers(*shape, dtype=np.float32):
    return np.arange(np.prod(shape)).reshape(shape).astype(dtype)


class Repository:
    def __init__(self, folder):
        self.folder = folder

    def onnx(self, graph, config=""):
        return onnx_model(self.folder, "built", graph, f'backend: "tensorrt"\n{config}')

    def plan(self, graph, config=None, filename="model.plan", **bounds):
        from inferfleet.scheduler.repository.model_folder import read_model
        from inferfleet.workers.backends.tensorrt.build import build_plan
        from inferfleet.workers.backends.tensorrt.recipe import Recipe

        source = self.onnx(graph, shapes(**bounds))
        plan = build_plan(source / "1/model.onnx", Recipe.of(read_model(source, 60).config))
        return write_model(self.folder, "planned", config, {filename: plan})


@pytest.fixture
def models(trt, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return Repository(tmp_path)


class TestServing:
    def test_a_plan_needs_no_configuration(self, models):
        model = Loaded(models.plan(DOUBLE, max="x:16x8"), "GPU")
        assert model.config["max_batch_size"] == 16
        assert model.config["dynamic_batching"]["preferred_batch_size"] == [16]
        assert [(t["name"], t["data_type"], t["dims"]) for t in model.config["input"]] == [("x", "TYPE_FP32", [-1])]
        first, second = model.batch({"x": numbers(2, 5)}, {"x": -numbers(3, 5)})
        np.testing.assert_array_equal(first["y"], 2 * numbers(2, 5))
        np.testing.assert_array_equal(second["z"], numbers(3, 5))
        assert list(model.infer({"x": numbers(1, 8)}, outputs=["z"])) == ["z"]

    def test_any_number_of_rows_runs_on_some_profile(self, models):
        config = 'max_batch_size: 32 instance_group { profile: ["0", "1"] }'
        model = Loaded(models.plan(DOUBLE, config, **TWO_PROFILES), "GPU")
        for shape in [(8, 4), (2, 64), (3, 8), (1, 1), (19, 5), (9, 33), (8, 4)]:
            np.testing.assert_array_equal(model.infer({"x": numbers(*shape)})["y"], 2 * numbers(*shape))

    def test_a_plan_uses_only_its_first_profile_unless_told(self, models):
        model = Loaded(models.plan(DOUBLE, **TWO_PROFILES), "GPU")
        with pytest.raises(InferenceError, match=r"'x' \[2, 64\]: profile 0 takes 'x' \[4..8, 1..8\]$") as raised:
            model.infer({"x": numbers(2, 64)})
        assert raised.value.code == Code.INVALID_ARGUMENT

    def test_an_engine_for_one_batch_size_takes_others(self, models):
        graph = "g (float16[4, 3] x) => (float16[4, 3] y) { y = Neg(x) }"
        model = Loaded(models.plan(graph, "max_batch_size: 8"), "GPU")
        for rows in (1, 4, 7):
            x = numbers(rows, 3, dtype=np.float16)
            np.testing.assert_array_equal(model.infer({"x": x})["y"], -x)

    def test_batches_in_flight_keep_apart(self, models):
        from inferfleet.schemas.wire.arrays import from_array
        from inferfleet.schemas.wire.messages import Request

        backend = Loaded(models.plan(DOUBLE, max="x:16x4096"), "GPU").model.backend
        flying = []
        for step in range(12):
            x = numbers(16 - step, 4096 - step) + step
            flying.append((x, backend.run(backend.gather([Request([from_array("x", x)], outputs=("y",))]))))
            if len(flying) == 2:
                sent, batch = flying.pop(0)
                np.testing.assert_array_equal(backend.wait(batch)["y"], 2 * sent)
        backend.close()

    def test_an_output_whose_shape_depends_on_the_data(self, models):
        graph = "g (float[6] x) => (int64[1, K] y) { y = NonZero(x) }"
        model = Loaded(models.plan(graph), "GPU")
        for x in ([0, 1, 0, 1, 0, 0], [0] * 6, [1] * 6):
            np.testing.assert_array_equal(model.infer({"x": np.float32(x)})["y"], np.nonzero(x))

    def test_a_shape_tensor(self, models):
        graph = "g (float[N] x, int64[2] s) => (float[A, B] y) { y = Reshape(x, s) }"
        model = Loaded(models.plan(graph, min="x:4,s:2x2", opt="x:12,s:3x4", max="x:36,s:6x6"), "GPU")
        assert [t["is_shape_tensor"] for t in model.config["input"]] == [False, True]
        for shape in [(3, 4), (6, 2), (2, 6)]:
            np.testing.assert_array_equal(model.infer({"x": numbers(12), "s": np.int64(shape)})["y"], numbers(*shape))
        with pytest.raises(InferenceError, match=r"'s' \[2..6, 2..6\]"):
            model.infer({"x": numbers(12), "s": np.int64([12, 1])})

    def test_inputs_that_do_not_go_together_are_the_callers_fault(self, models):
        graph = "g (float[N, A] a, float[N, B] b) => (float[N, C] y) { y = Add(a, b) }"
        model = Loaded(models.plan(graph, max="a:4x8,b:4x8"), "GPU")
        with pytest.raises(InferenceError) as raised:
            model.infer({"a": numbers(1, 3), "b": numbers(1, 5)})
        assert raised.value.code == Code.INVALID_ARGUMENT
        np.testing.assert_array_equal(model.infer({"a": numbers(1, 3), "b": numbers(1, 3)})["y"], 2 * numbers(1, 3))

    def test_onnx_is_built_once(self, models, tmp_path):
        folder = models.onnx(DOUBLE, "max_batch_size: 8\n" + shapes(**TWO_PROFILES))
        Loaded(folder, "GPU")
        (entry,) = tmp_path.glob("cache/inferfleet/tensorrt-*/*.engine")
        written = entry.stat()
        np.testing.assert_array_equal(Loaded(folder, "GPU").infer({"x": numbers(2, 64)})["z"], -numbers(2, 64))
        assert (entry.stat().st_ino, entry.stat().st_mtime_ns) == (written.st_ino, written.st_mtime_ns)

    def test_a_file_that_is_no_model(self, models, trt):
        error = load_error(write_model(models.folder, "a", None, {"model.plan": b"x" * 4096}), kind="GPU")
        assert "is not a TensorRT plan" in error
        assert f"This worker has TensorRT {trt.__version__}" in error
        folder = write_model(models.folder, "b", 'backend: "tensorrt"', {"model.onnx": b"\xff" * 64})
        assert "cannot read" in load_error(folder, kind="GPU")
