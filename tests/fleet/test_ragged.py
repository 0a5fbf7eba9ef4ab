"""Requests of different shapes in one batch."""

import json

import numpy as np
import pytest

from inferfleet.schemas.config.pbtxt import parse_config
from inferfleet.schemas.config.rules import check_config
from inferfleet.schemas.errors import ConfigError
from support.models import onnx_model, python_model

# Only a full batch runs.
RAGGED = """
max_batch_size: 3 dynamic_batching { max_queue_delay_microseconds: 60000000 }
input { name: "x" data_type: TYPE_FP32 dims: [ -1, -1 ] allow_ragged_batch: true }
"""
SCATTER = 'batch_output { target_name: "y" source_input: "x" }'
Y = 'output { name: "y" data_type: TYPE_FP32 dims: [ -1, -1 ] }'
WARMUP = """model_warmup { name: "w" batch_size: 2
    inputs { key: "x" value { data_type: TYPE_FP32 dims: [ 2, 2 ] zero_data: true } } }"""
# Triton's own example: two rows of [3, 1], and one of [2, 2].
ARRAYS = [np.arange(6.0).reshape(2, 3, 1), 10 + np.arange(4.0).reshape(1, 2, 2)]
KINDS = {
    "ELEMENT_COUNT": [6, 4],
    "ACCUMULATED_ELEMENT_COUNT": [6, 10],
    "ACCUMULATED_ELEMENT_COUNT_WITH_ZERO": [0, 6, 10],
    "MAX_ELEMENT_COUNT_AS_SHAPE": [0] * 6,
    "ITEM_SHAPE_FLATTEN": [3, 1, 3, 1, 2, 2],
}


def batch_input(kind, name="n", data_type="TYPE_INT32", source="x"):
    return f'batch_input {{ kind: BATCH_{kind} target_name: "{name}" data_type: {data_type} source_input: "{source}" }}'


def write_model_of_every_kind(repository):
    """Each row of an output repeats the whole batch input of that name."""
    takes = "".join(f", int32[K{i}] in_{kind}" for i, kind in enumerate(KINDS))
    gives = "".join(f", int32[B, K{i}] {kind}" for i, kind in enumerate(KINDS))
    graph = f"""kinds (float[N] x, float[B, 2] shapes{takes}) => (float[N] y, float[B, 2] item{gives}) {{
        y = Add(x, x)  item = Identity(shapes)  rows = Shape<end = 1>(shapes)
        one = Constant<value = int64[1] {{1}}>()  column = Concat<axis = 0>(rows, one)
        {" ".join(f"{kind} = Expand(in_{kind}, column)" for kind in KINDS)} }}"""
    config = (
        RAGGED + Y + SCATTER + WARMUP + batch_input("ITEM_SHAPE", "shapes", "TYPE_FP32") + 'output { name: "item" }'
    )
    config += "".join(batch_input(kind, f"in_{kind}") + f'output {{ name: "{kind}" }}' for kind in KINDS)
    onnx_model(repository, "kinds", graph, config)


@pytest.fixture(scope="module")
def fleet(shared_cluster):
    repository = shared_cluster.repository
    write_model_of_every_kind(repository)
    texts = (RAGGED + Y + SCATTER).replace("TYPE_FP32", "TYPE_STRING")
    onnx_model(repository, "texts", "g (string[N] x) => (string[N] y) { y = Identity(x) }", texts)
    onnx_model(
        repository, "long", "g (float[N] x) => (float[M] y) { y = Concat<axis = 0>(x, x) }", RAGGED + Y + SCATTER
    )
    onnx_model(repository, "square", "g (float[N, M] x) => (float[N, M] y) { y = Add(x, x) }", RAGGED + Y + SCATTER)
    source = """
        class TritonPythonModel:
            def execute(self, requests):
                seen = json.dumps([[(t.name(), t.shape()) for t in request.inputs()] for request in requests])
                return [pb_utils.InferenceResponse(parameters={"seen": seen}) for _ in requests]
    """
    python_model(repository, "python", RAGGED + Y + batch_input("ELEMENT_COUNT"), source)
    shared_cluster.process = shared_cluster.up()
    return shared_cluster


async def ask(fleet, model, arrays, datatype="FP32", **fields):
    tensors = [{"name": "x", "datatype": datatype, "shape": a.shape, "data": a.ravel().tolist()} for a in arrays]
    async with fleet.producer() as producer:
        sent = [
            await producer.send(model, {"inputs": [t], **fields}, lambda b: json.dumps(b).encode()) for t in tensors
        ]
        return [await one for one in sent]


def outputs_of(answer):
    return {output["name"]: np.reshape(output["data"], output["shape"]).tolist() for output in answer["outputs"]}


async def test_an_onnx_model_gets_every_kind_of_batch_input_and_its_output_is_scattered(fleet):
    for array, answer in zip(ARRAYS, await ask(fleet, "kinds", ARRAYS), strict=True):
        rows = len(array)
        expected = {"y": (2 * array).tolist(), "item": [list(array.shape[1:])] * rows}
        assert outputs_of(answer) == expected | {kind: [values] * rows for kind, values in KINDS.items()}
    assert [tensor["name"] for tensor in fleet.get("/v2/models/kinds").json["inputs"]] == ["x"]


async def test_strings_and_empty_requests_can_be_ragged(fleet):
    arrays = [np.array([[["a", "bb"]]]), np.empty((1, 0, 2), str), np.array([[[""], ["c"], ["d"]]])]
    answers = await ask(fleet, "texts", arrays, "BYTES")
    assert [outputs_of(answer)["y"] for answer in answers] == [array.tolist() for array in arrays]


async def test_an_output_of_the_wrong_size_is_an_error_and_never_a_neighbours_data(fleet):
    first, second = await ask(fleet, "long", ARRAYS)
    assert "has 12 elements, and its batch_output needs 6" in first["error"]["message"]
    assert "has 8 elements, and its batch_output needs 4" in second["error"]["message"]


async def test_a_python_model_gets_the_requests_as_they_are_and_a_warning_for_batch_input(fleet):
    for answer in await ask(fleet, "python", ARRAYS):
        assert json.loads(answer["parameters"]["seen"]) == [[["x", [2, 3, 1]]], [["x", [1, 2, 2]]]]
    (warning,) = [event for event in fleet.process.events() if event["level"] == "warning"]
    assert warning["model"] == "python" and "batch_input" in str(warning)


def test_a_model_that_cannot_take_a_flat_input_does_not_load(fleet):
    (reason,) = [entry["reason"] for entry in fleet.index() if entry["name"] == "square"]
    assert "config.pbtxt:3: input[0].allow_ragged_batch: gives the model shape [-1]" in reason


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (batch_input("ELEMENT_COUNT", source="z"), "unknown source input name 'z'"),
        (batch_input("ELEMENT_COUNT", data_type="TYPE_INT64"), "TYPE_INT32 or TYPE_FP32"),
        (batch_input("ELEMENT_COUNT", name="x"), "cannot be an input too"),
        (batch_input("ELEMENT_COUNT") * 2, "used twice"),
        ('batch_input { target_name: "n" }', "expects 1 source input, got 0"),
        ('batch_output { source_input: "x" }', "target_name: is missing"),
        (SCATTER.replace('"y"', '"z"'), "unknown target output name 'z'"),
        (SCATTER.replace('"y"', '"z"') + 'output { name: "z" dims: [ 1, 1, -1 ] }', "variable dimension"),
    ],
)
def test_a_wrong_entry_is_refused_by_name(text, reason):
    with pytest.raises(ConfigError, match=reason):
        check_config(parse_config((RAGGED + Y + text).encode(), "config.pbtxt")[0])
