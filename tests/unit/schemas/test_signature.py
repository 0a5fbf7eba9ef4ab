import re
from math import prod

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferfleet.schemas.config.model_config import caller_dims, reshaped
from inferfleet.schemas.config.pbtxt import parse_config
from inferfleet.schemas.config.signature import Signature
from inferfleet.schemas.errors import Code, InferenceError, LoadError
from inferfleet.schemas.wire.messages import Request
from inferfleet.schemas.wire.tensor import Tensor
from inferfleet.workers.backends.declared import Declared, complete_config

TENSORS = """
name: "m"
input { name: "x" data_type: TYPE_UINT8 dims: [ -1 ] }
input { name: "mask" data_type: TYPE_UINT8 dims: [ 2 ] optional: true }
input { name: "text" data_type: TYPE_STRING dims: [ 1 ] optional: true }
output { name: "y" data_type: TYPE_UINT8 dims: [ 1 ] }
"""


def signature(max_batch_size=4):
    return Signature(parse_config(f"max_batch_size: {max_batch_size} {TENSORS}".encode(), "config.pbtxt")[0])


def tensor(name, *shape, datatype="UINT8"):
    return Tensor(name, datatype, shape, bytes(prod(shape)))


def fit(*inputs):
    return signature().check(Request(list(inputs)))


def test_the_first_dimension_counts_the_rows():
    found = fit(tensor("x", 3, 5), tensor("mask", 3, 2))
    assert (found.rows, found.input_bytes) == (3, 21)


def test_a_request_without_rows_still_takes_a_place():
    assert fit(tensor("x", 0, 5)).rows == 1


def test_without_batching_dims_are_the_whole_shape():
    assert signature(0).check(Request([tensor("x", 100), tensor("mask", 2)])).rows == 1


def test_the_size_of_strings_is_not_remembered():
    assert fit(tensor("x", 1, 1), tensor("text", 1, 1, datatype="BYTES")).input_bytes is None


def test_requests_join_whatever_their_rows_and_the_order_of_their_inputs():
    assert fit(tensor("x", 1, 5), tensor("mask", 1, 2)).key == fit(tensor("mask", 3, 2), tensor("x", 3, 5)).key


def test_requests_stay_apart_when_a_size_or_an_optional_input_differs():
    forms = [[tensor("x", 1, 5)], [tensor("x", 1, 6)], [tensor("x", 1, 5), tensor("mask", 1, 2)]]
    assert len({fit(*inputs).key for inputs in forms}) == 3


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ([], "missing required input(s) ['x']"),
        ([tensor("z", 1, 1)], "unexpected inference input 'z' for model 'm', whose inputs are ['x', 'mask', 'text']"),
        ([tensor("x", 1, 1)] * 2, "'x' is given twice"),
        ([tensor("x", 1, 1, datatype="INT8")], "is 'INT8', but model 'm' expects 'UINT8'"),
        ([tensor("x", 3)], "Expected [-1, -1] (the first dimension is the batch), got [3]"),
        ([tensor("x", 1, 1), tensor("mask", 1, 3)], "Expected [-1, 2]"),
        ([tensor("x", 1, 1), tensor("mask", 2, 2)], "'mask' has batch size 2, but 'x' has 1"),
        ([tensor("x", 5, 1)], "batch-size must be <= 4"),
    ],
)
def test_a_wrong_request_is_told_what_the_model_expects(inputs, cause):
    with pytest.raises(InferenceError, match=re.escape(cause)):
        fit(*inputs)


def test_outputs_are_checked_even_when_the_inputs_have_been_seen_before():
    checker = signature()
    checker.check(Request([tensor("x", 1, 1)], outputs=("y",)))
    with pytest.raises(InferenceError, match="unexpected inference output 'z'"):
        checker.check(Request([tensor("x", 1, 1)], outputs=("z",)))


def test_a_reshape_carries_variable_sizes_over_in_order():
    assert reshaped((5, 6, 7), [-1, 6, -1], [-1, 2, 3, -1]) == (5, 2, 3, 7)
    assert reshaped((1,), [1], []) == ()


def completed(text, dims, datatype="FP32"):
    """The configuration of a model file whose input `x` and output `y` have these dims."""
    config, _ = parse_config(text.encode(), "config.pbtxt")
    complete_config(config, [Declared("x", datatype, dims)], [Declared("y", datatype, dims)])
    return config


@pytest.mark.parametrize(
    ("text", "declared", "max_batch_size", "shape"),
    [
        pytest.param("", [-1, 3], 4, [-1, 3], id="a variable first dimension is the batch"),
        pytest.param("", [2, 3], 0, [2, 3], id="a fixed one is not"),
        pytest.param("", [-1], 4, [-1, 1], id="a batch of scalars is a column"),
        pytest.param("", None, 0, [], id="a scalar"),
        pytest.param("max_batch_size: 1", [1, 3], 1, [-1, 3], id="a batch fixed at one"),
        pytest.param("dynamic_batching { preferred_batch_size: 16 }", [-1, 3], 16, [-1, 3], id="room for preferred"),
        pytest.param('input { name: "x" dims: [5, 3] }', [-1, 3], 0, [5, 3], id="written dims of full rank"),
        pytest.param('input { name: "x" dims: [-1, -1] }', [-1, 3], 0, [-1, 3], id="a size that the model fixes"),
    ],
)
def test_a_signature_is_completed_from_the_model_file(text, declared, max_batch_size, shape):
    config = completed(text, declared)
    assert (config["max_batch_size"], caller_dims(config, config["input"][0])) == (max_batch_size, shape)
    assert ("dynamic_batching" in config) == (max_batch_size > 1)


@pytest.mark.parametrize(
    ("text", "datatype", "error"),
    [
        ('input { name: "z" }', "FP32", "input[0].name: the model has no 'z', only ['x']"),
        ('input { name: "x" optional: true }', "FP32", "input[0].optional: the model cannot run without 'x'"),
        ('output { name: "y" dims: [2, 4] }', "FP32", "output[0].dims: gives shape [2, 4], but the model has [2, 3]"),
        ("max_batch_size: 8", "FP32", "max_batch_size: must be 0"),
        ("", None, "'x' is a sequence, a map or another type"),
    ],
)
def test_a_configuration_that_contradicts_the_model_file_is_refused(text, datatype, error):
    with pytest.raises(LoadError, match=re.escape(error)):
        completed(text, [2, 3], datatype)


names, shapes = st.sampled_from(["x", "x", "mask", "z"]), st.lists(st.integers(0, 5), max_size=3)


@given(st.lists(st.tuples(names, shapes), max_size=3), st.sampled_from([0, 4]))
def test_any_request_fits_in_a_batch_or_is_refused_as_invalid(inputs, max_batch_size):
    try:
        found = signature(max_batch_size).check(Request([tensor(name, *shape) for name, shape in inputs]))
    except InferenceError as error:
        assert error.code is Code.INVALID_ARGUMENT
    else:
        assert 1 <= found.rows <= max(1, max_batch_size)
