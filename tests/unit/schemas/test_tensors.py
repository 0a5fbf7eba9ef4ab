import math
import struct

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferfleet.schemas.errors import Code, InferenceError
from inferfleet.schemas.wire.arrays import datatype_of, dtype_of, from_array, to_array
from inferfleet.schemas.wire.tensor import DATATYPES, Tensor, parse_tensors

EXTREMES = {
    "BOOL": [True, False],
    **{f"UINT{bits}": [0, 2**bits - 1] for bits in (8, 16, 32, 64)},
    **{f"INT{bits}": [-(2 ** (bits - 1)), 2 ** (bits - 1) - 1] for bits in (8, 16, 32, 64)},
    "FP16": [65504.0, -math.inf],
    "FP32": [2.0**-149, math.inf],
    "FP64": [0.1, -1.7976931348623157e308],
    "BF16": [2.0**127, -1.5],
    "BYTES": [b"", b"\xff\x00ends in zero\x00"],
}


def parse(datatype, shape, data):
    return parse_tensors([{"name": "x", "datatype": datatype, "shape": shape, "data": data}])[0]


def attached(size):
    return {"name": "x", "datatype": "UINT8", "shape": [2], "parameters": {"binary_data_size": size}}


@pytest.mark.parametrize("datatype", DATATYPES)
@pytest.mark.parametrize("shape", [[], [0], [2, 0, 3], [2], [2, 2], [2, 40_000]], ids=str)
def test_values_survive_as_a_list_as_bytes_and_as_an_array(datatype, shape):
    values = (EXTREMES[datatype] * 40_000)[: math.prod(shape)]
    tensor = parse(datatype, shape, values)
    assert tensor.values() == values
    assert parse(datatype, shape, bytes(tensor.data)) == tensor
    for writable in (False, True):
        array = to_array(tensor, writable=writable)
        assert (array.dtype, list(array.shape), array.ravel().tolist()) == (dtype_of(datatype), shape, values)
        assert from_array("x", array) == tensor
        assert from_array("x", array).values() == values


def test_bytes_are_little_endian_and_row_major():
    assert parse("UINT16", [2, 2], [[1, 2], [3, 256]]).data == b"\1\0\2\0\3\0\0\1"


def test_each_string_has_its_length_in_utf8_before_it():
    assert parse("BYTES", [2], ["é", ""]).data == b"\2\0\0\0\xc3\xa9\0\0\0\0"


@pytest.mark.parametrize("datatype", ["FP16", "FP32", "FP64", "BF16"])
def test_nan_stays_nan(datatype):
    assert math.isnan(parse(datatype, [1], [math.nan]).values()[0])


@given(st.floats(width=32, allow_nan=False) | st.sampled_from([1 + 2**-8, 1 + 3 * 2**-8]))
def test_bf16_rounds_as_ml_dtypes_does(value):
    assert parse("BF16", [1], [value]).data == np.array([value], "f4").astype(ml_dtypes.bfloat16).tobytes()


@pytest.mark.parametrize("columns", [3, 20_000], ids=["copied", "viewed"])
@pytest.mark.parametrize(
    "arrange",
    [np.transpose, lambda a: a[::-1, ::2], lambda a: a[0, ::2], lambda a: a.astype(">i8"), lambda a: a.view(np.matrix)],
    ids=["transposed", "strided", "strided vector", "big-endian", "subclass"],
)
def test_an_array_is_sent_by_its_values_whatever_its_memory_layout(arrange, columns):
    array = arrange(np.arange(2 * columns).reshape(2, columns))
    tensor = from_array("x", array)
    assert (tensor.datatype, tensor.shape, len(tensor.data)) == ("INT64", array.shape, array.nbytes)
    assert tensor.values() == np.asarray(array).ravel().tolist()


@pytest.mark.parametrize(
    "array", [np.array(["é", "7"]), np.array(["é".encode(), b"7"]), np.array(["é", 7], object)], ids=["U", "S", "O"]
)
def test_every_kind_of_string_array_is_bytes(array):
    assert from_array("x", array).values() == ["é".encode(), b"7"]


@pytest.mark.parametrize("kind", [bytearray, memoryview, np.bytes_])
def test_a_bytes_like_element_is_sent_as_its_bytes(kind):
    array = np.empty(1, object)
    array[0] = kind(b"\xffa")
    assert from_array("x", array).values() == [b"\xffa"]


def test_an_array_of_no_datatype_is_refused_by_name():
    with pytest.raises(TypeError, match="complex64"):
        datatype_of(np.dtype("complex64"))


def test_unaligned_bytes_give_an_aligned_array():
    array = to_array(Tensor("x", "FP64", (1,), memoryview(b"\0" + struct.pack("<d", 2.5))[1:]))
    assert array.flags.aligned and array.tolist() == [2.5]


def test_writing_to_a_writable_array_leaves_the_tensor_alone():
    tensor = Tensor("x", "UINT8", (1,), bytearray(b"\1"))
    to_array(tensor, writable=True)[0] = 9
    assert tensor.values() == [1]


@pytest.mark.parametrize(
    ("datatype", "shape", "data", "cause"),
    [
        ("float32", [1], [1], "datatype 'float32' is not one of"),
        ("FP32", [-1], [1], "whole numbers from 0, not -1"),
        ("FP32", [0, 2**40, 2**40], [], "too large"),
        ("FP32", [1] * 33, [1], "at most 32"),
        ("FP32", [3], [1, 2], "needs 3 values, got 2"),
        ("FP32", [2], b"1234", "needs 8 bytes, got 4"),
        ("FP32", [1], ["1"], "'1' is not a value of datatype FP32"),
        ("FP32", [1], "AAAA", "must be a list or raw bytes"),
        ("FP32", [1], None, "neither 'data' nor"),
        ("INT32", [1], [1.5], "1.5 is not a value"),
        ("INT32", [1], [True], "True is not a value"),
        *((kind, [1], [None], "None is not a value") for kind in ("INT32", "BOOL", "BYTES")),
        ("UINT8", [1], [256], "out of range"),
        ("FP16", [1], [1e6], "out of range"),
        ("FP64", [1], [10**400], "out of range"),
        ("BYTES", [1], b"\5\0\0\0ab", "runs past the end"),
        ("BYTES", [1], bytes(8), "4 bytes follow"),
        ("BYTES", [2], bytes(4), "needs 2 strings, got 1"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_wrong_tensor_is_refused_with_its_name_and_the_cause(datatype, shape, data, cause):
    with pytest.raises(InferenceError, match=f"INVALID_ARGUMENT: tensor 'x'.*{cause}"):
        parse(datatype, shape, data)


@pytest.mark.parametrize("datatype", ["FP16", "BF16", "FP32", "FP64"])
def test_null_is_nan_in_a_list_of_floats(datatype):
    assert repr(parse(datatype, [2, 1], [[1], [None]]).values()) == "[1.0, nan]"


def test_tensors_take_attached_bytes_in_order():
    assert [t.values() for t in parse_tensors([attached(2)] * 2, b"\1\2\3\4")] == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("size", "data", "cause"),
    [(2, b"1", "1 bytes are left"), (2, None, "0 bytes"), (2, b"123", "belong to no tensor"), (-2, b"12", "a count")],
)
def test_attached_bytes_must_add_up(size, data, cause):
    with pytest.raises(InferenceError, match=cause):
        parse_tensors([attached(size)], data)


leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=2) | st.binary(max_size=8)


@given(
    st.sampled_from(list(DATATYPES)),
    st.lists(st.integers(0, 2), max_size=2) | st.lists(leaves, max_size=2),
    st.recursive(leaves, lambda inner: st.lists(inner, max_size=2), max_leaves=4),
)
def test_any_tensor_is_either_usable_or_refused_as_invalid(datatype, shape, data):
    try:
        tensor = parse(datatype, shape, data)
    except InferenceError as error:
        assert error.code is Code.INVALID_ARGUMENT
    else:
        assert to_array(tensor).size == len(tensor.values()) == math.prod(shape)
