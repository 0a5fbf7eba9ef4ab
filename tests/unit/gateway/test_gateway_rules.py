"""What the gateway works out for the extensions, without a fleet."""

import base64

import pytest

from inferfleet.gateway.extensions.classification import labels_of
from inferfleet.gateway.extensions.generate import as_inference
from inferfleet.gateway.grpc.codec import encode_answer
from inferfleet.gateway.grpc.messages import pb
from inferfleet.gateway.http.control import control_parameters
from inferfleet.runtime.telemetry import stats
from inferfleet.schemas.errors import InferenceError
from inferfleet.schemas.fleet.catalog import ModelSpec
from inferfleet.schemas.wire.messages import Answer
from inferfleet.schemas.wire.tensor import Tensor


def shape_given(value, dims, max_batch_size=0):
    config = {"max_batch_size": max_batch_size, "input": [{"name": "x", "data_type": "TYPE_INT32", "dims": dims}]}
    return as_inference({"x": value}, config)["inputs"][0]["shape"]


def test_generate_puts_a_flat_list_into_the_last_variable_dimension():
    assert shape_given(7, [1], max_batch_size=4) == [1, 1]
    assert shape_given([0] * 6, [-1, 2], max_batch_size=4) == [1, 3, 2]
    assert shape_given([0] * 6, [2], max_batch_size=4) == [3, 2]
    assert shape_given([[0] * 3] * 2, [-1, -1]) == [2, 3]
    assert shape_given([], [-1]) == [0]
    with pytest.raises(InferenceError, match="can not convert input 'x'"):
        shape_given([0] * 5, [-1, 2])


def test_an_ensemble_has_the_labels_of_the_step_that_makes_the_output():
    def ensemble(name, step, output_map, **labels):
        steps = [{"model_name": step, "output_map": output_map}]
        return ModelSpec(name, config={"ensemble_scheduling": {"step": steps}}, labels=labels)

    specs = [
        ModelSpec("net", labels={"scores": ["ant"]}),
        ensemble("inner", "net", {"scores": "middle"}),
        ensemble("outer", "inner", {"middle": "out"}),
        ensemble("labelled", "net", {"scores": "out"}, out=["bee"]),
        ensemble("cycle", "cycle", {"out": "out"}),
    ]
    by_name = {spec.name: spec for spec in specs}
    assert [list(labels_of(by_name, name, "out")) for name in by_name] == [[], [], ["ant"], ["bee"], []]


def test_files_to_load_are_decoded_even_if_broken_into_lines():
    content = bytes(range(256))
    given = {"config": "{}", "file:1/model.onnx": base64.encodebytes(content).decode()}
    assert control_parameters({"parameters": given}) == {"config": "{}", "file:1/model.onnx": content}


def test_reports_are_short_and_add_up_except_for_the_time_of_the_last_inference():
    one, other, total = stats.ModelStats(), stats.ModelStats(), stats.ModelStats()
    for totals, rows in [(one, 2), (other, 2), (other, 512), (other, 513)]:
        totals.count_batch(rows, 1, 256, 0)
    assert len(one.used_slots()) < stats.ROW_LENGTH / 10
    total.add(one.used_slots())
    total.add(other.used_slots())
    found = [(size, count, list(times)) for size, count, times in total.batches()]
    assert found == [(2, 2, [2, 512, 0]), (512, 1, [1, 256, 0]), (1024, 1, [1, 256, 0])]
    assert total.row[stats.LAST_INFERENCE_MS] == other.row[stats.LAST_INFERENCE_MS] > 0


@pytest.mark.parametrize("size", [0, 1, 127, 128, 16_383, 16_384, 1 << 21])
def test_responses_that_are_framed_by_hand_are_what_protobuf_reads(size):
    tensors = [Tensor("a", "UINT8", (size,), memoryview(b"a" * size)), Tensor("b", "UINT8", (1,), b"b")]
    answer = Answer("3", tensors, {"large": 1 << 63}, {}, 0)
    unary = pb.ModelInferResponse.FromString(b"".join(encode_answer("m", "q", answer)))
    assert (unary.raw_output_contents, unary.parameters["large"].uint64_param) == ([b"a" * size, b"b"], 1 << 63)
    unary.parameters["triton_final_response"].bool_param = False
    streamed = b"".join(encode_answer("m", "q", answer, False))
    assert pb.ModelStreamInferResponse.FromString(streamed).infer_response == unary
