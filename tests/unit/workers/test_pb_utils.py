"""`triton_python_backend_utils` as a model's own unit tests use it: with no server."""

import ctypes
import gc
import json
import runpy
import subprocess
import sys
import weakref
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import structlog.testing
import triton_python_backend_utils as pb_utils

from inferfleet.schemas.config.pbtxt import parse_config
from inferfleet.workers.backends.pb_utils import dlpack
from inferfleet.workers.backends.pb_utils.metrics import registry

Tensor, Family, Refusal = pb_utils.Tensor, pb_utils.MetricFamily, pb_utils.TritonModelException
NUMBERS = [bool, "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8"]
X = {"name": "x", "data_type": "TYPE_FP32", "dims": [2]}


class Exports:
    """A tensor of some other library. Like an older one, it takes no options."""

    def __init__(self, array, device=1):
        self.array, self.device = array, device

    def __dlpack__(self):
        capsule = self.array.__dlpack__()
        dlpack._header_of(capsule).device_type = self.device
        return capsule

    def __dlpack_device__(self):
        return self.device, 0


@pytest.mark.parametrize("dtype", [*NUMBERS, ml_dtypes.bfloat16])
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_a_tensor_survives_dlpack_as_a_capsule_and_as_an_object(dtype, shape):
    array = np.arange(int(np.prod(shape))).reshape(shape).astype(dtype)
    for source in (Tensor("x", array).to_dlpack(), Tensor("x", array), array):
        back = Tensor.from_dlpack("y", source).as_numpy()
        assert (back.dtype, back.shape, back.tobytes()) == (array.dtype, shape, array.tobytes())


@pytest.mark.parametrize("dtype", NUMBERS)
def test_numpy_reads_a_tensor_through_dlpack_without_a_copy(dtype):
    array = np.arange(4).astype(dtype)
    seen = np.from_dlpack(Tensor("x", array))
    assert seen.dtype == array.dtype and np.shares_memory(seen, array)


def test_bf16_has_dlpacks_own_code():
    capsule = Tensor("x", np.ones(1, ml_dtypes.bfloat16)).to_dlpack()
    header = dlpack._header_of(capsule)
    assert (header.code, header.bits, ctypes.string_at(header.data, 2)) == (4, 16, b"\x80\x3f")


@pytest.mark.parametrize("view", [np.s_[:, ::2], np.s_[::-1], np.s_[1:, 1:]])
def test_strided_tensors_arrive_in_row_order(view):
    array = np.arange(12.0).reshape(3, 4).T[view]
    for source in (Exports(array), array.__dlpack__(), array.__dlpack__(max_version=(1, 0))):
        assert Tensor.from_dlpack("y", source).as_numpy().tolist() == array.tolist()


def test_read_only_and_big_endian_arrays_can_be_exported():
    array = np.frombuffer(b"\x00\x01\x00\x02", ">u2")
    assert np.from_dlpack(Tensor("x", array)).tolist() == [1, 2]


def test_a_capsule_keeps_its_array_and_then_frees_it():
    array = np.arange(3)
    capsule, watched = Tensor("x", array).to_dlpack(), weakref.ref(array)
    del array
    tensor = Tensor.from_dlpack("y", capsule)
    assert watched() is not None
    del capsule
    assert watched() is None and tensor.as_numpy().tolist() == [0, 1, 2]


def test_a_tensor_on_a_gpu_is_copied_by_its_own_library_or_refused(monkeypatch):
    # Another test may have imported it, and it would take the pretended address for a real one.
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    on_gpu = Exports(np.arange(2), device=2)
    for source in (on_gpu, on_gpu.__dlpack__()):
        with pytest.raises(Refusal, match="copy it to the CPU"):
            Tensor.from_dlpack("y", source)
    on_gpu.cpu = lambda: Exports(np.array([7, 8]))
    assert Tensor.from_dlpack("y", on_gpu).as_numpy().tolist() == [7, 8]


@pytest.mark.parametrize(
    ("attempt", "reason"),
    [
        (lambda: Tensor("x", np.array([b"a"], object)).to_dlpack(), "string tensors"),
        (lambda: Tensor.from_dlpack("x", [1]), "not this list"),
        (lambda: Tensor.from_dlpack("x", np.zeros(1, "c8").__dlpack__()), "no tensor datatype"),
        (lambda: Tensor("", np.zeros(1)), "empty string"),
    ],
)
def test_what_a_tensor_cannot_be_is_refused(attempt, reason):
    with pytest.raises(Refusal, match=reason):
        attempt()


def test_a_tensor_copies_what_triton_copies():
    numbers, strings = np.zeros(4), np.array([b"old"], object)
    tensors = [Tensor("x", array) for array in (numbers, numbers[::2], strings)]
    numbers[:], strings[0] = 1, b"new"
    assert [tensor.as_numpy()[0] for tensor in tensors] == [1, 0, b"old"]


def draft(text=""):
    return pb_utils.ModelConfig(json.dumps(parse_config(text.encode(), "config.pbtxt")[0]))


def test_auto_completion_fills_in_what_is_not_written():
    config = draft('max_batch_size: 2 input { name: "x" }')
    config.add_input({**X, "dims": (2,)})
    config.set_max_batch_size(8)
    config.set_model_transaction_policy({"decoupled": True})
    done = config.as_dict()
    assert [X.items() <= tensor.items() for tensor in done["input"]] == [True]
    assert done["max_batch_size"] == 8 and pb_utils.using_decoupled_model_transaction_policy(done)


@pytest.mark.parametrize(
    ("written", "method", "argument", "reason"),
    [
        ("max_batch_size: 9", "set_max_batch_size", 8, "max_batch_size 9"),
        ('input { name: "x" dims: 3 }', "add_input", X, "has dims"),
        ('output { name: "x" data_type: TYPE_INT8 }', "add_output", X, "has data_type TYPE_INT8"),
        ('input { name: "x" }', "add_input", {**X, "optional": True}, "has optional False"),
        ('input { name: "x" optional: true }', "add_input", {**X, "optional": False}, "has optional True"),
        ("", "add_input", {"name": "x"}, "lacks"),
        ("", "add_input", {**X, "reshape": {}}, "not ..reshape"),
        ("", "add_output", {**X, "optional": True}, "not ..optional"),
        ("", "set_model_transaction_policy", {"coupled": True}, "only 'decoupled'"),
        ("model_transaction_policy {}", "set_model_transaction_policy", {"decoupled": True}, "already False"),
    ],
)
def test_auto_completion_cannot_contradict_what_is_written(written, method, argument, reason):
    with pytest.raises(ValueError, match=reason):
        getattr(draft(written), method)(argument)


def test_auto_completion_cannot_change_the_scheduler():
    with pytest.raises(ValueError, match="has sequence_batching"):
        draft("sequence_batching {}").set_dynamic_batching()


def test_the_logger_has_tritons_levels():
    logger = pb_utils.Logger
    with structlog.testing.capture_logs() as lines:
        logger.log("100%")
        logger.log("a", logger.WARNING)
        logger.log("b", logger.LogLevel.ERROR)
        logger.log_warn("c")
    expected = [("info", "100%"), ("warning", "a"), ("error", "b"), ("warning", "c")]
    assert [(line["log_level"], line["event"]) for line in lines] == expected


def test_metrics_with_the_same_name_and_labels_share_a_value():
    first, second = (Family("unit_shared", "", Family.COUNTER).Metric({"a": "1"}) for _ in range(2))
    first.increment(2)
    second.increment(np.float32(0.5))
    assert (first.value(), Family("unit_shared", "", Family.COUNTER).Metric().value()) == (2.5, 0)


def test_a_gauge_ends_with_its_last_metric():
    gauge = Family("unit_gauge", "", Family.GAUGE).Metric()
    gauge.set(3)
    gauge.increment(-1)
    assert gauge.value() == 2 and "unit_gauge" in [row[0] for row in registry.read()]
    del gauge
    gc.collect()
    assert "unit_gauge" not in [row[0] for row in registry.read()]


@pytest.mark.parametrize(
    ("attempt", "reason"),
    [
        (lambda c, h: Family("a b", "", Family.COUNTER), "metric name"),
        (lambda c, h: Family("a\n", "", Family.COUNTER), "metric name"),
        (lambda c, h: Family("unit_counter", "", Family.GAUGE), "is a counter already"),
        (lambda c, h: c.Metric({"a-b": ""}), "label name"),
        (lambda c, h: c.Metric({"__name__": "x"}), "label name"),
        (lambda c, h: c.Metric().increment(-1), "only go up"),
        (lambda c, h: c.Metric().increment(float("nan")), "only go up"),
        (lambda c, h: c.Metric().set(1), "does not support set"),
        (lambda c, h: c.Metric().observe(1), "does not support observe"),
        (lambda c, h: c.Metric(buckets=[1]), "takes no buckets"),
        (lambda c, h: h.Metric(), "needs buckets"),
        (lambda c, h: h.Metric(buckets=[1, 1]), "rising order"),
        (lambda c, h: h.Metric(buckets=[float("nan")]), "rising order"),
        (lambda c, h: h.Metric({"le": "1"}, [1]), "'le'"),
        (lambda c, h: h.Metric(buckets=[1]).value(), "does not support value"),
    ],
)
def test_a_misused_metric_says_why(attempt, reason):
    with pytest.raises(Refusal, match=reason):
        attempt(Family("unit_counter", "", Family.COUNTER), Family("unit_histogram", "", Family.HISTOGRAM))


def test_with_no_server_the_model_dir_is_where_the_model_is(tmp_path):
    source = "import triton_python_backend_utils as pb\nclass TritonPythonModel:\n def where(self):\n"
    (tmp_path / "model.py").write_text(source + "  return pb.get_model_dir()\nfound = TritonPythonModel().where()")
    assert runpy.run_path(str(tmp_path / "model.py"))["found"] == str(tmp_path)
    with pytest.raises(Refusal, match="only inside"):
        pb_utils.get_model_dir()


def test_inside_tritons_stub_the_name_is_left_to_tritons_own_module(tmp_path):
    """The stub has a module of its own built in, and appends its folder to the path."""
    (tmp_path / "triton_python_backend_utils.py").write_text("WHOSE = 'theirs'")
    as_the_stub = (
        f"import sys; sys.builtin_module_names += ('c_python_backend_utils',); sys.path += [{str(tmp_path)!r}]"
    )
    # An installed copy comes before that folder, and an editable one does not.
    alias = pb_utils.__path__[0].replace("pb_utils", "alias")
    (tmp_path / "site").mkdir()
    (tmp_path / "site/triton_python_backend_utils").symlink_to(alias)
    run = f"sys.path.insert(0, {str(tmp_path / 'site')!r}); import triton_python_backend_utils as pb; print(pb.WHOSE)"
    assert subprocess.check_output([sys.executable, "-c", f"{as_the_stub}; {run}"], text=True) == "theirs\n"


def test_every_public_name_of_tritons_module_is_there():
    """As `dir()` lists them in Triton 2.51, without the modules that it imports."""
    names = """InferenceRequest InferenceResponse Logger MetricFamily ModelConfig PreferredMemory
        TRITONSERVER_MEMORY_CPU
        TRITONSERVER_MEMORY_GPU TRITONSERVER_REQUEST_FLAG_SEQUENCE_END TRITONSERVER_REQUEST_FLAG_SEQUENCE_START
        TRITONSERVER_REQUEST_RELEASE_ALL TRITONSERVER_REQUEST_RELEASE_RESCHEDULE TRITONSERVER_RESPONSE_COMPLETE_FINAL
        TRITON_STRING_TO_NUMPY Tensor TritonError TritonModelException deserialize_bytes_tensor get_input_config_by_name
        get_input_tensor_by_name get_model_dir get_output_config_by_name get_output_tensor_by_name is_model_ready
        load_model numpy_to_triton_type serialize_byte_tensor triton_string_to_numpy triton_to_numpy_type unload_model
        using_decoupled_model_transaction_policy"""
    assert [name for name in names.split() if not hasattr(pb_utils, name)] == []


def test_the_manuals_unit_test_passes_beside_the_example_model():
    root = Path(__file__).parents[3]
    example = (root / "docs/reference/python-models.md").read_text().rpartition("```python")[2].partition("```")[0]
    command = [sys.executable, "-B", "-c", f"{example}\ntest_adds_one(); print('passed')"]
    assert subprocess.check_output(command, cwd=root / "examples/models/add_one/1", text=True) == "passed\n"


def test_bytes_stand_for_text():
    assert (
        pb_utils.Tensor("größe".encode(), np.zeros(1)).name()
        == pb_utils.TritonError("größe".encode()).message()
        == "größe"
    )


CALL = {"model_name": "m", "inputs": [], "requested_output_names": ["y"]}


@pytest.mark.parametrize(
    ("given", "error"),
    [
        *[({name: None}, TypeError) for name in (*CALL, "request_id", "correlation_id", "model_version", "flags")],
        ({"timeout": 1.5}, TypeError),
        ({"inputs": [None]}, Refusal),
        ({"inputs": [np.ones(1)]}, TypeError),
        ({"requested_output_names": [None]}, TypeError),
        ({"requested_output_names": [""]}, Refusal),
        ({"correlation_id": 1.5}, Refusal),
        ({"parameters": []}, Refusal),
        ({"parameters": {"a": [1]}}, Refusal),
    ],
)
def test_a_request_checks_its_arguments_as_tritons_does(given, error):
    with pytest.raises(error):
        pb_utils.InferenceRequest(**CALL | given)


@pytest.mark.parametrize(
    ("given", "error", "reason"),
    [
        ({"output_tensors": None}, TypeError, "list of tensors"),
        ({"output_tensors": [None]}, Refusal, "should not be empty"),
        ({"parameters": []}, Refusal, "got <class 'list'>"),
        ({"parameters": {1: "a"}}, Refusal, "keys to have type str, found type <class 'int'>"),
        ({"parameters": {"a": None}}, Refusal, "bool/int/str, found type <class 'NoneType'>, for 'a'"),
    ],
)
def test_a_response_checks_its_arguments_as_tritons_does(given, error, reason):
    with pytest.raises(error, match=reason):
        pb_utils.InferenceResponse(**given)


@pytest.mark.parametrize("arguments", [[None], [7], ["text", 20], ["text", None]])
def test_the_logger_takes_only_text_and_its_own_levels(arguments):
    with pytest.raises(TypeError):
        pb_utils.Logger.log(*arguments)


def test_lists_are_copies_and_other_results_have_tritons_types():
    tensors, parameters = [Tensor("x", np.ones(1))], {"a": "é"}
    request = pb_utils.InferenceRequest(**CALL | {"inputs": tensors, "parameters": parameters})
    response = pb_utils.InferenceResponse(tensors, parameters=parameters)
    for changed in (tensors, parameters, request.inputs(), response.output_tensors()):
        changed.clear()
    assert (len(request.inputs()), len(response.output_tensors()), request.requested_output_names()) == (1, 1, {"y"})
    assert (request.parameters(), json.loads(response.parameters())) == ('{"a":"é"}', {"a": "é"})
    assert (pb_utils.serialize_byte_tensor(np.array([], object)), pb_utils.serialize_byte_tensor(np.ones(1))) == (
        (),
        None,
    )
