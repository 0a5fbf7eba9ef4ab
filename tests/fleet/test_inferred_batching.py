"""Requests are joined only where the configuration says so, or the model's rows are shown to be independent."""

import json

import numpy as np
import pytest

from inferfleet.cli import check
from inferfleet.cli.options import build_parser
from inferfleet.scheduler.policy.batching import BatchRule
from inferfleet.schemas.errors import InferenceError
from support.backends import plugin_backends
from support.backends.loading import Loaded, load_error
from support.callers import body_of
from support.models import onnx_model, write_model
from support.pipelines import chain, ensemble


def graph(body, takes="float[N, 3] x", gives="float[N, 3] y", constants=""):
    return f"g ({takes}) => ({gives}) {f'<{constants}>' if constants else ''} {{ {body} }}"


def numbers(count):
    return ",".join(map(str, np.random.default_rng(1).normal(0, 0.3, count).round(3)))


def keeping_rows_above(least):
    body = "top = ReduceMax<axes = [1], keepdims = 0>(x) keep = Greater(top, least) y = Compress<axis = 0>(x, keep)"
    return graph(body, gives="float[M, 3] y", constants=f"float least = {{{least}}}")


NEGATE = graph("y = Neg(x)")
RUNNING_SUM = graph("y = CumSum(x, axis)", constants="int64 axis = {0}")
DETECTOR = keeping_rows_above(0.5)
INDEPENDENT = {
    "classifier": graph(
        "h = MatMul(x, w) y = Softmax<axis = 1>(h) label = ArgMax<axis = 1, keepdims = 0>(y)",
        gives="float[N, 4] y, int64[N] label",
        constants=f"float[3, 4] w = {{{numbers(12)}}}",
    ),
    "convolution of any image": graph(
        "c = Conv<strides = [8, 8]>(x, w) r = Relu(c) y = GlobalAveragePool(r)",
        "float[N, C, H, W] x",
        "float[N, 2, 1, 1] y",
        f"float[2, 3, 13, 13] w = {{{numbers(2 * 3 * 13 * 13)}}}",
    ),
    "masked mean of embeddings": graph(
        "e = Gather(table, ids) m = Cast<to = 1>(mask) w = Mul(e, m) s = ReduceSum(w, axes) n = ReduceSum(m, axes) "
        "y = Div(s, n)",
        "int64[N, T] ids, int64[N, T] mask",
        "float[N, 1] y",
        f"float[5] table = {{{numbers(5)}}}, int64[1] axes = {{1}}",
    ),
    "half precision": graph("y = Softmax<axis = 1>(x)", "float16[N, 3] x", "float16[N, 3] y"),
    "strings": graph("y = Concat<axis = 1>(x, x)", "string[N, 1] x", "string[N, 2] y"),
}
MEAN = "mean = ReduceMean<axes = [0]>(x)"
DEPENDENT = {
    "detector": (DETECTOR, "has shape"),
    "filter that keeps every made-up row": (keeping_rows_above(-1e9), "its graph has Compress"),
    "softmax over rows": (graph("y = Softmax<axis = 0>(x)"), "differs"),
    "running sum": (RUNNING_SUM, "differs"),
    "running sum from the end": (RUNNING_SUM.replace("CumSum", "CumSum<reverse = 1>"), "differs"),
    "attention over rows": (
        graph("t = Transpose(x) s = MatMul(x, t) a = Softmax<axis = 1>(s) y = MatMul(a, x)"),
        "differs",
    ),
    "leak below the rounding": (
        graph(f"{MEAN} little = Mul(mean, share) y = Add(x, little)", constants="float share = {0.00001}"),
        "changes with its batch's other requests",
    ),
    "count of rows": (graph("n = Size(x) f = Cast<to = 1>(n) y = Div(x, f)"), "differs"),
    "rescaling when some value is large": (
        graph(
            "top = ReduceMax<keepdims = 0>(x) big = Greater(top, limit) less = Div(x, limit) y = Where(big, less, x)",
            constants="float limit = {100}",
        ),
        "differs",
    ),
    "largest count of the batch": (
        graph("top = ReduceMax(x) y = Sub(x, top)", "int64[N, 8] x", "int64[N, 8] y"),
        "differs",
    ),
    "random": (graph("noise = RandomUniformLike(x) y = Add(x, noise)"), "differs"),
    "alarm that never goes off": (
        graph(
            f"{MEAN} d = Sub(x, mean) alarm = Greater(d, far) y = Neg(x)",
            gives="float[N, 3] y, bool[N, 3] alarm",
            constants="float far = {1e6}",
        ),
        "'alarm' was constant or NaN",
    ),
    "NaN": (graph("zero = Sub(x, x) y = Div(zero, zero)"), "constant or NaN"),
    "one row only": (graph("r = Reshape(x, row) y = Add(r, x)", constants="int64[2] row = {1, 3}"), "fails on made-up"),
    "takes no made-up input": (
        graph("i = Add(x, far) y = Gather(t, i)", "int64[N, 3] x", constants="int64 far = {500}, float[1] t = {1}"),
        "takes none of the made-up inputs",
    ),
}


@pytest.fixture
def load(tmp_path):
    return lambda text, config=None, **options: Loaded(onnx_model(tmp_path, "m", text, config), **options)


def joins(model):
    assert BatchRule.of(model.config).joins == model.model.batching.joins
    return model.model.batching.joins


@pytest.mark.parametrize("kind", INDEPENDENT)
def test_independent_rows_are_joined_with_no_configuration(load, kind):
    model = load(INDEPENDENT[kind])
    assert joins(model) and model.config["max_batch_size"] == 4, model.model.batching


@pytest.mark.parametrize("config", [None, "dynamic_batching { preferred_batch_size: 8 }", "max_batch_size: 8"])
@pytest.mark.parametrize("kind", DEPENDENT)
def test_rows_that_are_not_shown_to_be_independent_are_not_joined(load, kind, config):
    text, reason = DEPENDENT[kind]
    model = load(text, config)
    assert not joins(model) and reason in model.model.batching.reason, model.model.batching
    assert model.config["max_batch_size"] == (8 if config == "max_batch_size: 8" else 0)


@pytest.mark.parametrize("config", [None, 'input { name: "x" dims: 3 }'])
def test_a_model_that_runs_alone_takes_and_gives_any_number_of_rows(load, config):
    x = np.float32([[1, 0, 0], [0, 0, 0], [2, 0, 0], [0, 0, 0], [0, 0, 0], [0, 3, 0]])
    assert load(DETECTOR, config).infer({"x": x})["y"].tolist() == x[[0, 2, 5]].tolist()


def test_a_model_is_tested_where_no_file_can_be_written(load, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    assert joins(load(NEGATE))


def test_an_inferred_size_limits_batches_and_not_requests(load):
    x = np.ones((9, 3), "f4")
    assert load(NEGATE).infer({"x": x})["y"].tolist() == (-x).tolist()
    with pytest.raises(InferenceError, match="must be <= 4"):
        load(NEGATE, "max_batch_size: 4").infer({"x": x})


def test_a_tensor_of_rows_alone_keeps_tritons_shape_unless_the_rows_are_seen_to_meet(load):
    sums = load(graph("y = CumSum(x, axis)", "float[T] x", "float[T] y", "int64 axis = {0}"))
    assert sums.infer({"x": np.ones(5, "f4")})["y"].tolist() == [1, 2, 3, 4, 5]
    unknown, joined = (load(graph(body, "float[N] x", "float[N] y")) for body in ("y = Sub(x, x)", "y = Neg(x)"))
    assert not joins(unknown) and joins(joined)
    assert [model.infer({"x": np.ones((5, 1), "f4")})["y"].shape for model in (unknown, joined)] == [(5, 1)] * 2
    assert sums.model.backend.identity != unknown.model.backend.identity == joined.model.backend.identity


def test_a_written_batch_is_joined_untested_and_never_cut_where_its_rows_are_missing(load):
    model = load(DETECTOR, "max_batch_size: 4 dynamic_batching {}")
    assert joins(model)
    missing, kept = model.batch({"x": np.zeros((1, 3), "f4")}, {"x": np.ones((1, 3), "f4")})
    assert "needs max_batch_size: 0" in missing.message and kept["y"].tolist() == [[1, 1, 1]]


def test_a_request_whose_rows_meet_is_not_halved_to_fit_in_memory(load, monkeypatch):
    model = load(RUNNING_SUM, "max_batch_size: 8")
    run = model.model.backend.run
    monkeypatch.setattr(model.model.backend, "run", lambda b: run(b) if len(b.inputs["x"]) < 3 else bytes(1 << 60))
    assert "ran out of memory" in model.batch({"x": np.ones((4, 3), "f4")})[0].message


@pytest.mark.parametrize(("body", "slots"), [("y = Add(x, old)", 4), ("t = ReduceMax(old) y = Add(x, t)", 1)])
def test_steps_of_different_sequences_are_joined_on_the_same_terms(load, body, slots):
    text = graph(f"{body} new = Neg(y)", "float[N, 3] x, float[N, 3] old", "float[N, 3] y, float[N, 3] new")
    state = 'state { input_name: "old" output_name: "new" data_type: TYPE_FP32 dims: 3 }'
    assert load(text, f"sequence_batching {{ {state} }}").config["max_batch_size"] == slots


@pytest.mark.parametrize("more", ["", 'input { name: "x" dims: 3 }', "dynamic_batching { preferred_batch_size: 2 }"])
def test_a_written_zero_turns_batching_off(load, more):
    model = load(NEGATE, f"max_batch_size: 0 {more}")
    assert not joins(model) and (model.config["input"][0]["dims"], model.config["parameters"]) == ([-1, 3], {})


@pytest.mark.parametrize(
    ("config", "settings", "size"),
    [
        (None, ["default-max-batch-size=16"], 16),
        (None, ["onnxruntime,default-max-batch-size=0", "default-max-batch-size=16"], 0),
        (None, ["tensorflow,default-max-batch-size=16"], 4),
        ("max_batch_size: 0", ["default-max-batch-size=16"], 0),
        ("max_batch_size: 2", ["default-max-batch-size=0"], 2),
    ],
)
def test_the_default_size_is_for_models_that_write_none(load, config, settings, size):
    assert load(NEGATE, config, backend_config=settings).config["max_batch_size"] == size


def test_without_auto_complete_the_tensors_must_be_written(tmp_path):
    error = load_error(onnx_model(tmp_path, "m", NEGATE), backend_config=["auto-complete-config=false"])
    assert "input: must be written, since auto-complete is off" in error


def test_check_says_which_it_is(tmp_path, capsys):
    onnx_model(tmp_path, "joined", NEGATE), onnx_model(tmp_path, "alone", RUNNING_SUM)
    onnx_model(tmp_path, "zero", NEGATE, "max_batch_size: 0 instance_group { count: 0 }")
    (onnx_model(tmp_path, "absent", NEGATE, 'backend: "onnxruntime"') / "1/model.onnx").unlink()
    assert check.run(build_parser().parse_args(["check", "--json", str(tmp_path)])) == 0
    models = {model["name"]: model for model in json.loads(capsys.readouterr().out)["models"]}
    assert {name: model["batching"] for name, model in models.items()} == {
        "joined": "requests are joined into batches: a test found its rows independent",
        "alone": "each request runs alone: output 'y' differs between a joined run and separate ones",
        "zero": "each request runs alone: max_batch_size is 0",
        "absent": "it is decided at load: requests are joined only if the model's rows prove to be independent",
    }
    assert [remark["field"] for remark in models["zero"]["ignored"]] == ["instance_group[0].count"]


def test_a_fleet_logs_each_verdict_and_outlives_a_test_that_crashes(cluster):
    write_model(cluster.repository, "brittle", 'backend: "brittle"', {"unused": ""})
    onnx_model(cluster.repository, "joined", graph("y = Neg(x)", "float[N, W] x", "float[N, W] y"))
    ensemble(cluster.repository, "wide", chain("joined"), max_batch_size=16)
    up = cluster.up(environment=plugin_backends.install(cluster.folder / "site"))
    for model in ("brittle", "joined", "wide"):
        cluster.wait_for(model)
        assert cluster.infer(model, body_of(2, rows=9)).json["outputs"][0]["data"] == [-2] * 9
    said = {line["model"]: line["batching"] for line in up.events("model is loaded")}
    assert said["brittle"].startswith("each request runs alone: the test with made-up inputs ended its process")
    assert said["joined"].startswith("requests are joined")
