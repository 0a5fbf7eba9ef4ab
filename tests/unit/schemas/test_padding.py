"""The configuration of mixed lengths, and padding and cutting round a backend."""

import numpy as np
import pytest

from inferfleet.cli.check import check
from inferfleet.schemas.config.pbtxt import parse_config
from inferfleet.schemas.config.signature import Signature
from inferfleet.schemas.errors import ConfigError
from inferfleet.schemas.wire.arrays import from_array, to_array
from inferfleet.schemas.wire.messages import Request
from inferfleet.workers.backends.joined import JoinedBackend
from inferfleet.workers.backends.padded import PaddedBackend
from support.models import parameters

BATCHING = 'backend: "onnxruntime" max_batch_size: 8 dynamic_batching {}'
TENSORS = """
input { name: "ids" data_type: TYPE_UINT8 dims: [ -1 ] } input { name: "grid" data_type: TYPE_FP16 dims: [ -1, 2, -1 ] }
input { name: "flag" data_type: TYPE_BOOL dims: [ 1 ] } output { name: "y" data_type: TYPE_FP32 dims: [ -1 ] }
"""
IDS = parameters(pad_inputs="ids=0")


def report_on(tmp_path, text):
    (tmp_path / "config.pbtxt").write_text(text)
    return check([tmp_path / "config.pbtxt"])[0]


def test_check_honours_the_parameters(tmp_path):
    given = parameters(pad_inputs=" ids = 255, grid[0][2]=-inf,", cut_outputs="", max_batch_tokens=64)
    report = report_on(tmp_path, BATCHING + TENSORS + given)
    assert report.passes and not report.ignored and "parameters.inferfleet_pad_inputs" in report.honoured


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (parameters(pad_inputs=""), "must name an input"),
        (parameters(pad_inputs="ids"), "'ids' needs a pad value"),
        (parameters(pad_inputs="ids=0, ids=1"), "names 'ids' twice"),
        (parameters(pad_inputs="idz=0"), "has no input 'idz', only ['ids', 'grid', 'flag']"),
        (parameters(pad_inputs="ids=256"), "'ids' is UINT8, so its pad value cannot be '256'"),
        (parameters(pad_inputs="ids=0.5"), "cannot be '0.5'"),
        (parameters(pad_inputs="grid[0]=1e9"), "is FP16, so its pad value cannot be"),
        (parameters(pad_inputs="flag=false"), "'flag' has no variable dimension"),
        (parameters(pad_inputs="grid=0"), "say which of them is the length, as in 'grid[0]'"),
        (parameters(pad_inputs="grid[1]=0"), "[1] is not a variable one"),
        (parameters(pad_inputs="grid[3]=0"), "[3] is not a variable one"),
        (IDS + parameters(cut_outputs="z"), "has no output 'z'"),
        (IDS + parameters(cut_outputs="y=0"), "takes no pad value"),
        (IDS + 'output { name: "z" dims: [ -1, -1 ] }', "inferfleet_cut_outputs: 'z' has dims [-1, -1], so say"),
        (IDS + parameters(max_batch_tokens=0), "must be a whole number above 0, not '0'"),
        (parameters(max_batch_tokens=9), "needs inferfleet_pad_inputs"),
        (IDS + "model_transaction_policy { decoupled: true }", "cannot be combined with a decoupled model"),
        (IDS + 'input { name: "r" dims: [ -1 ] allow_ragged_batch: true }', "combined with allow_ragged_batch"),
        (IDS + 'batch_output { target_name: "y" source_input: "ids" }', "combined with batch_output"),
    ],
)
def test_check_names_a_mistake(tmp_path, text, reason):
    assert reason in report_on(tmp_path, BATCHING + TENSORS + text).error


@pytest.mark.parametrize(
    ("start", "reason"),
    [
        ("max_batch_size: 8", "needs dynamic_batching"),
        ("dynamic_batching {}", "a max_batch_size above 0"),
        ("max_batch_size: 8 sequence_batching {}", "combined with sequence_batching"),
        ('platform: "ensemble" ensemble_scheduling {}', "combined with an ensemble"),
        ('backend: "llm"', "combined with a model that generates text"),
    ],
)
def test_check_names_the_kinds_of_model_that_cannot_be_padded(tmp_path, start, reason):
    assert reason in report_on(tmp_path, start + TENSORS + IDS).error


def config_of(text):
    return parse_config(text.encode(), "config.pbtxt")[0]


def request_of(outputs=("y",), **arrays):
    return Request([from_array(name, array) for name, array in arrays.items()], outputs=outputs)


def test_requests_join_whatever_their_length_unless_they_are_empty_or_differ_elsewhere():
    signature = Signature(config_of(BATCHING + TENSORS + parameters(pad_inputs="ids=0, grid[2]=0")))

    def key(length, height):
        arrays = {"ids": np.zeros((1, length), "u1"), "grid": np.zeros((1, height, 2, length), "f2")}
        return signature.check(request_of(flag=np.ones((1, 1), bool), **arrays)).key

    assert key(3, 1) == key(9, 1) and len({key(3, 1), key(3, 2), key(0, 1)}) == 3


class Echo(JoinedBackend):
    def run(self, batch):
        self.seen = batch.inputs["x"]
        return {"y": self.seen, "first": self.seen[:, :, :1].copy()}


def run(config, requests):
    backend = PaddedBackend(config, echo := Echo(config, None))
    outcomes = backend.scatter(backend.run(backend.gather(requests)), requests)
    return echo.seen, outcomes


RESHAPED = "data_type: TYPE_FP32 dims: [ 1, 2, -1 ] reshape { shape: [ 2, -1 ] }"
ECHO = f'{BATCHING} input {{ name: "x" {RESHAPED} }} output {{ name: "y" {RESHAPED} }}' + parameters(pad_inputs="x=-1")


def test_an_inner_axis_is_found_through_a_reshape_and_the_requests_are_left_as_they_were():
    arrays = [np.ones((2, 2, 1), "f"), np.full((1, 2, 3), 2, "f")]
    seen, outcomes = run(config_of(ECHO), requests := [request_of(x=array) for array in arrays])
    assert seen.tolist() == [[[1, -1, -1]] * 2] * 2 + [[[2, 2, 2]] * 2]
    for array, request, outcome in zip(arrays, requests, outcomes, strict=True):
        assert to_array(outcome.outputs[0]).tolist() == to_array(request.inputs[0]).tolist() == array.tolist()


def test_a_variable_output_that_is_not_as_long_as_the_inputs_is_an_error_even_alone():
    config = config_of(ECHO + 'output { name: "first" data_type: TYPE_FP32 dims: [ 2, -1 ] }')
    (error,) = run(config, [request_of(("first",), x=np.ones((1, 2, 3), "f"))])[1]
    assert "has shape [1, 2, 1] for inputs of length 3; list in inferfleet_cut_outputs" in error.message


def test_a_scalar_is_refused_once_the_backend_has_had_its_say():
    config = config_of(BATCHING + 'input { name: "x" data_type: TYPE_FP32 }' + parameters(pad_inputs="x=0"))
    with pytest.raises(ConfigError, match="'x' has no variable dimension"):
        PaddedBackend(config, Echo(config, None))
