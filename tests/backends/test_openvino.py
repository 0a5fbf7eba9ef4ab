"""The OpenVINO backend, on models that OpenVINO has saved."""

import subprocess
import sys

import numpy as np
import pytest

from inferfleet.schemas.errors import InferenceError
from inferfleet.schemas.wire.arrays import dtype_of
from inferfleet.workers.backends.joined import Arrays
from support.backends.loading import Loaded, load_error
from support.backends.openvino_models import export_small, framework, ir_model, small_network, small_weights
from support.models import onnx_model, write_model

X = np.random.default_rng(1).normal(size=(4, 4)).astype("f4")


def parameters(**values):
    return "".join(f'parameters {{ key: "{k}" value {{ string_value: "{v}" }} }}\n' for k, v in values.items())


def small(repository, config=None, rows=-1, layout=None):
    return ir_model(repository, "m", {"x": ("f32", [rows, 4])}, small_network, config, layout)


def exact(x):
    first, second, third = small_weights()
    return np.tanh(np.maximum(x.astype("f8") @ first, 0) @ second) @ third


def check_batches(model, reference=exact):
    for sizes in ([1], [2, 1], [4]):
        parts = np.split(X[: sum(sizes)], np.cumsum(sizes)[:-1])
        for part, outcome in zip(parts, model.batch(*[{"x": part} for part in parts]), strict=True):
            np.testing.assert_allclose(outcome["y"], reference(part), atol=1e-5)
        assert len(model.executions) == 1


def compiled(model):
    return model.model.backend._request.get_compiled_model()


def test_a_model_without_a_configuration_matches_openvino(tmp_path):
    reference = export_small(tmp_path, "m")
    model = Loaded(tmp_path / "m")
    assert (model.config["max_batch_size"], model.config["input"][0]["dims"]) == (4, [4])
    assert "dynamic_batching" in model.config
    assert not model.model.backend.may_keep_state
    check_batches(model, reference)


def test_without_a_layout_no_batching_is_inferred_so_any_size_is_taken(tmp_path):
    model = Loaded(small(tmp_path))
    assert (model.config["max_batch_size"], model.config["input"][0]["dims"]) == (0, [-1, 4])
    assert model.infer({"x": np.tile(X, (5, 1))})["y"].shape == (20, 4)
    assert model.infer({"x": X[:0]})["y"].shape == (0, 4)


@pytest.mark.parametrize(
    ("config", "layout", "first"),
    [
        ("max_batch_size: 4", None, "?"),
        (None, "NC", "?"),
        ("max_batch_size: 4 " + parameters(ENABLE_BATCH_PADDING="YES"), None, "4"),
    ],
)
def test_a_model_saved_for_one_row_takes_batches(tmp_path, config, layout, first):
    model = Loaded(small(tmp_path, config, rows=1, layout=layout))
    assert str(compiled(model).input().partial_shape) == f"[{first},4]"
    check_batches(model)


def test_a_batch_size_written_into_the_graph_is_padded_to(tmp_path):
    def forward(ops, x):
        return {"y": ops.negative(ops.reshape(ops.reshape(x, [16], False), [4, 4], False))}

    inputs = {"x": ("f32", [4, 4])}
    check_batches(Loaded(ir_model(tmp_path, "m", inputs, forward, "max_batch_size: 4")), np.negative)
    assert "cannot take a batch of 8" in load_error(ir_model(tmp_path, "n", inputs, forward, "max_batch_size: 8"))


def test_inputs_are_reshaped_only_when_asked(tmp_path):
    inputs, forward = {"x": ("f32", [1, 3])}, lambda ops, x: {"y": ops.negative(x)}
    config = 'max_batch_size: 4 input { name: "x" data_type: TYPE_FP32 dims: 4 }'
    assert "input[0].dims" in load_error(ir_model(tmp_path, "m", inputs, forward, config))
    config += parameters(RESHAPE_IO_LAYERS="yes")
    check_batches(Loaded(ir_model(tmp_path, "n", inputs, forward, config)), np.negative)
    assert "cannot be reshaped" in load_error(small(tmp_path, config.replace("dims: 4", "dims: 5")))


def test_configured_types_are_converted_and_any_of_a_tensors_names_will_do(tmp_path):
    config = 'input { name: "x" data_type: TYPE_UINT8 } output { name: "z" data_type: TYPE_FP16 }'
    model = Loaded(ir_model(tmp_path, "m", {"x": ("f32", [2])}, lambda ops, x: {"y z": ops.negative(x)}, config))
    z = model.infer({"x": np.array([1, 200], "u1")})["z"]
    assert (z.dtype, z.tolist()) == (np.float16, [-1, -200])


@pytest.mark.parametrize(
    ("kind", "datatype"), [("bf16", "BF16"), ("f16", "FP16"), ("f64", "FP64"), ("i64", "INT64"), ("boolean", "BOOL")]
)
def test_datatypes(tmp_path, kind, datatype):
    model = Loaded(ir_model(tmp_path, "m", {"x": (kind, [-1])}, lambda ops, x: {"y": ops.concat([x, x], 0)}))
    x = np.array([0, 3], dtype_of(datatype))
    y = model.infer({"x": x})["y"]
    assert (y.dtype, y.tolist()) == (x.dtype, x.tolist() * 2)


def test_strings(tmp_path):
    model = Loaded(ir_model(tmp_path, "m", {"x": ("string", [-1, 2])}, lambda ops, x: {"x": x}))
    for rows in ([[b"", "é".encode()], [b"\xff", b"a\0b"]], [[b"a", b"bcd"]], [[b"", b""]]):
        assert model.infer({"x": np.array(rows, object)})["x"].tolist() == rows
    assert "ends in a zero byte" in model.batch({"x": np.array([[b"a", b"b\0"]], object)})[0].message


def test_scalars_nameless_outputs_and_only_the_wanted_ones(tmp_path):
    model = Loaded(ir_model(tmp_path, "m", {"x": ("f32", [])}, lambda ops, x: {"y": ops.abs(x), "": ops.sign(x)}))
    assert model.infer({"x": np.array(-2, "f4")}) == {"y": 2, "output_1": -1}
    assert model.infer({"x": np.array(-3, "f4")}, outputs=["y"]) == {"y": 3}


def test_an_unknown_rank_needs_dims(tmp_path):
    inputs, forward = {"x": ("f32", "...")}, lambda ops, x: {"y": ops.negative(x)}
    assert "unknown rank" in load_error(ir_model(tmp_path, "m", inputs, forward))
    config = 'max_batch_size: 4 input { name: "x" dims: 4 } output { name: "y" dims: 4 }'
    check_batches(Loaded(ir_model(tmp_path, "n", inputs, forward, config)), np.negative)


def test_an_output_outlives_the_next_run(tmp_path):
    backend = Loaded(small(tmp_path, rows=4)).model.backend
    first = backend.run(Arrays({"x": X}, ["y"]))["y"]
    backend.run(Arrays({"x": -X}, ["y"]))
    np.testing.assert_allclose(first, exact(X), atol=1e-5)


def running_total(tmp_path, config=None):
    ov = framework()
    x = ov.opset13.parameter([1], np.float32, name="x")
    total = ov.opset13.add(ov.opset6.read_value(ov.opset13.constant(np.zeros(1, "f4")), "total"), x)
    total.output(0).tensor.set_names({"y"})
    folder = write_model(tmp_path, "m", config, {})
    ov.save_model(ov.Model([ov.opset13.result(total)], [ov.opset6.assign(total, "total")], [x]), folder / "1/model.xml")
    return folder


def test_variables_carry_nothing_from_one_request_to_the_next(tmp_path):
    model = Loaded(running_total(tmp_path))
    assert [model.infer({"x": np.ones(1, "f4")})["y"][0] for _ in range(3)] == [1, 1, 1]


def test_variables_last_for_one_sequence(cluster):
    running_total(cluster.repository, "sequence_batching { max_sequence_idle_microseconds: 60000000 }")
    cluster.up()
    cluster.wait_for("m")

    def step(sequence, start=False, end=False):
        marks = {"sequence_id": sequence, "sequence_start": start, "sequence_end": end}
        body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "data": [1]}], "parameters": marks}
        return cluster.infer("m", body).json["outputs"][0]["data"][0]

    assert [step(1, start=True), step(1), step(1, end=True)] == [1, 2, 3]
    assert [step(2, start=True), step(2), step(2, start=True), step(2, end=True)] == [1, 2, 1, 2]


def test_sequences_cannot_share_variables(tmp_path):
    config = "sequence_batching { oldest { max_candidate_sequences: 2 } }"
    assert "2 sequences would share the model's variables" in load_error(running_total(tmp_path, config))


def test_a_request_that_fails_in_an_onnx_file_never_gets_the_answer_before_it(tmp_path):
    graph = "m (float[N] x, float[M] z) => (float[N] y) { y = Add(x, z) }"
    model = Loaded(onnx_model(tmp_path, "m", graph, 'backend: "openvino"'))
    for z in X:
        np.testing.assert_array_equal(model.infer({"x": X[0], "z": z})["y"], X[0] + z)
        for _ in range(2):
            with pytest.raises(InferenceError, match="shape"):
                model.infer({"x": X[0], "z": z[:3]})


def test_precision_and_threads(tmp_path):
    ov, model = framework(), compiled(Loaded(small(tmp_path, parameters(PERFORMANCE_HINT="throughput"))))
    assert model.get_property("INFERENCE_PRECISION_HINT") == ov.Type.f32
    assert model.get_property("INFERENCE_NUM_THREADS") == 1
    assert "THROUGHPUT" in str(model.get_property("PERFORMANCE_HINT"))
    model = Loaded(small(tmp_path, parameters(HINT_BF16="YES", INFERENCE_NUM_THREADS=1)), threads=2)
    assert compiled(model).get_property("INFERENCE_NUM_THREADS") == 1
    np.testing.assert_allclose(model.infer({"x": X})["y"], exact(X), atol=0.1)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("PERFORMANCE_HINT", "fast"),
        ("INFERENCE_NUM_THREADS", "-1"),
        ("HINT_BF16", "perhaps"),
        ("ENABLE_BATCH_PADDING", "perhaps"),
        ("TARGET_DEVICE", "NPU"),
        ("CPU_EXTENSION_PATH", "missing.so"),
    ],
)
def test_a_bad_parameter_is_named(tmp_path, name, value):
    error = load_error(small(tmp_path, parameters(**{name: value})))
    assert name in error
    assert value in error


@pytest.mark.parametrize(
    ("file", "content"), [("model.xml", b""), ("model.xml", b"<net"), ("model.bin", b"12"), ("model.bin", None)]
)
def test_a_damaged_file(tmp_path, file, content):
    folder = small(tmp_path)
    (folder / "1" / file).unlink()
    if content is not None:
        (folder / "1" / file).write_bytes(content)
    error = load_error(folder)
    assert "OpenVINO cannot load" in error
    assert ".cpp" not in error


def test_a_missing_library_names_the_extra(tmp_path, monkeypatch):
    folder = small(tmp_path)
    monkeypatch.setitem(sys.modules, "openvino", None)
    monkeypatch.delitem(sys.modules, "inferfleet.workers.backends.openvino")
    assert "inferfleet[openvino]" in load_error(folder)


def test_the_telemetry_package_is_never_imported(tmp_path):
    """A stand-in comes first on the path, so nothing is sent even if this fails."""
    (tmp_path / "openvino_telemetry.py").write_text("raise SystemExit('telemetry was imported')")
    source = "import inferfleet.workers.backends.openvino"
    result = subprocess.run([sys.executable, "-c", source], cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


def test_a_layout_that_names_a_batch_is_not_enough_to_join_requests(tmp_path):
    def load(name, forward):
        return Loaded(ir_model(tmp_path, name, {"x": ("f32", [-1, 4])}, forward, layout="NC"))

    assert load("along", lambda ops, x: {"y": ops.softmax(x, 1)}).model.batching.joins
    model = load("across", lambda ops, x: {"y": ops.softmax(x, 0)})
    assert model.config["max_batch_size"] == 0
    np.testing.assert_allclose(model.infer({"x": np.ones((5, 4), "f4")})["y"], np.full((5, 4), 0.2), 1e-6)
